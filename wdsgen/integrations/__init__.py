"""Subclasses of other libraries' trainers that take a Loader. Each file imports its library."""
