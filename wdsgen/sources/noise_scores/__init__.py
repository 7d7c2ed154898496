"""Initial noises with the scores of their images."""
