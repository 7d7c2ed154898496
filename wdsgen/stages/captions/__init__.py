"""The stages that choose, change, drop or tokenize captions."""
