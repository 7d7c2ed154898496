"""Reading users' files as they are saved: listings, paths, text, tables and tensors."""
