"""Finding, loading and calling the models."""
