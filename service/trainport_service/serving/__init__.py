"""Warm models on workers, and the endpoints that name them."""
