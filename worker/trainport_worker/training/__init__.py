"""What runs in a rank: one training loop for every strategy."""
