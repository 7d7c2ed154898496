"""Models that make latents, text embeddings and teacher features, run as a source of the converter."""
