"""A user's own fields that lie over the picture, such as depth maps: telling them, and moving them."""
