"""Making batches ahead of the trainer, on threads or in workers, within a memory budget."""
