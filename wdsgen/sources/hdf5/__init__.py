"""Images and latents in HDF5 files."""
