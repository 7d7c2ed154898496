"""Sets that wdsgen wrote or indexed, as the source of another."""
