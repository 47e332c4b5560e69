"""What all routes rest on: strict parsing, problems, documentation, logs and metrics."""
