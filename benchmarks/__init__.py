"""Trainport, timed from outside and beside what people would otherwise run."""
