"""What belongs to a job: its inputs, attempts and results. Its life is in `service.queue`."""
