"""Mirrors every job to an MLflow server.

`backlog` runs in the service, and knows which jobs have news. A child process, `__main__`, reads
them from the database and talks to MLflow, so that the service never waits for it or imports it.
"""
