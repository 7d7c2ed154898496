"""The stages of a pipeline, one to a file."""
