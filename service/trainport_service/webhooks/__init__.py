"""Signed calls on a job's end: recorded with the end itself, then sent until they arrive."""
