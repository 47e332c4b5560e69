"""Runs a whole script of the user's. `host` is where to begin reading."""
