"""A set as the files that other trainers read."""
