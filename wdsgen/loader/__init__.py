"""Running a plan: from positions to delivered batches."""
