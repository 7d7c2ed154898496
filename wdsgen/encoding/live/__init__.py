"""Embedding captions during training."""
