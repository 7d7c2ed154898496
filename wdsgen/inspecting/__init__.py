"""Looking at a set: `inspect`, `ls`, `history` and `dupes`. Each returns what its command's --json prints."""
