"""Changing a set that exists: add, remove, merge and compact, and finding what to remove."""
