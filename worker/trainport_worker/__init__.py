"""The worker: an agent that talks to the service, and the ranks that train."""
