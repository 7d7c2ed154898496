"""What each kind of field means, one kind to a file: how it is checked, stored, decoded and collated."""
