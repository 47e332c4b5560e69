"""Calls to make when jobs end."""
