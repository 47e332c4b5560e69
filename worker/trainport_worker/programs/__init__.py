"""What a launched process runs: a rank, the host of a script, a check, a prediction, an export."""
