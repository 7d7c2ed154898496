"""Going on from a saved state, also with other settings or data than it was saved with."""
