"""Contact sheets: pictures of batches and of duplicates."""
