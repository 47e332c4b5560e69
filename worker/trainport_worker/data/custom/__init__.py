"""Users' own map-style datasets."""

from trainport_worker.data.custom.source import CustomSource

__all__ = ["CustomSource"]
