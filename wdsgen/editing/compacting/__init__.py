"""`compact`: choosing the tars that must be replaced, and writing them."""
