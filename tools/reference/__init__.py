"""The manual's two reference pages, which are made from the docstrings and from the commands' help."""
