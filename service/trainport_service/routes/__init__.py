"""The HTTP routes: thin, over plain functions."""
