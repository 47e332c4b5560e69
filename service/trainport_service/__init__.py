"""The FastAPI server: it keeps the queue and tells workers what to run."""
