"""Users' own models, losses and datasets, fitted to the one training loop."""
