"""Short tasks that a worker does with no device: checks, estimates, evaluations, exports."""
