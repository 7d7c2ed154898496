"""`--update`: bringing a set in line with its source."""
