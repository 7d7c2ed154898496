"""Erasing samples from the files of every version."""
