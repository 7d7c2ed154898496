"""`dupes`: finding the samples that have the same pictures, or nearly."""
