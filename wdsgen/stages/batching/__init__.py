"""The stages that decide which samples share a batch."""
