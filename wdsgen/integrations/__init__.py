"""Loaders in other libraries' training loops. Each file imports its library, and only when it is used."""
