"""The latent and text cache of musubi-tuner, with its dataset config."""
