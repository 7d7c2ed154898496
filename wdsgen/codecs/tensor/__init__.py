"""Tensors, in batches and in packs."""
