"""Running a conversion: cutting the work, doing it in parallel, resuming it."""
