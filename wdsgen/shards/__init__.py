"""The format on disk, and the classes that write and read it."""
