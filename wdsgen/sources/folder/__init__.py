"""A folder of images or videos."""
