"""What people would otherwise run."""
