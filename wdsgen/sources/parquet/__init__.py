"""Parquet files of images, preference pairs or latents."""
