"""Alembic's scripts. The service runs them as it starts."""
