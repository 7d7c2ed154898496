"""`add`: new fields and scores for the samples that a set has."""
