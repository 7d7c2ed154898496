"""The `decode` stage, which turns raw samples into tensors."""
