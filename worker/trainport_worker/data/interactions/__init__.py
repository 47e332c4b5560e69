"""A log of who chose what, read as one row for each user."""

from trainport_worker.data.interactions.source import Interactions

__all__ = ["Interactions"]
