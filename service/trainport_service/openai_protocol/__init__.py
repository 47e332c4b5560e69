"""OpenAI's protocol, as a thin layer over uploads, jobs and served models."""
