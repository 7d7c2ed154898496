"""Races wdsgen against other loaders on the same samples, timed in the same way."""
