"""VAEs: from pictures and clips to latents, and back."""
