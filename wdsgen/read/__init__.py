"""From rows of a set to samples and batches."""
