"""Datasets as trainers describe them: kohya's sd-scripts, musubi-tuner and diffusion-pipe."""
