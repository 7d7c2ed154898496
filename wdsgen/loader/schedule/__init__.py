"""Which samples each step has: from a set's index to buckets, packs and a rank's slices."""
