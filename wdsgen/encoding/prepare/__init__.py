"""Getting a sample's pictures, clips and captions ready for the models."""
