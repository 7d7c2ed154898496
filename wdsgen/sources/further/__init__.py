"""A sample's further images, such as the source of an edit, from folders and columns."""
