"""Short tasks that a worker does for a waiting caller: check, predict and export."""
