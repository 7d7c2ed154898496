"""Dividing whole tars and row groups into parts that are small enough to shuffle."""
