"""What a launched process runs: a rank, the host of a script, a worker call, warm models."""
