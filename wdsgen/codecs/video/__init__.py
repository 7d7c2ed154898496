"""Videos, and the clips that are decoded from them."""
