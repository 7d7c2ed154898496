"""Text models: from captions to embeddings."""
