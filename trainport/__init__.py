"""Trainport: training as a service."""
