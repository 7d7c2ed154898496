"""Samples from tars in stored order, for a plain pipeline without a Loader."""
