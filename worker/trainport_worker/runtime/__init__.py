"""What every part of the worker stands on: devices, ranks, seeds, caches, messages, errors."""
