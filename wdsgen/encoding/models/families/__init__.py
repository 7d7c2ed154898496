"""The model families that `--model` knows. Each has a file here, and is listed in registry.py."""
