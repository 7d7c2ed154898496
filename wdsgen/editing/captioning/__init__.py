"""Captions from a vision model behind an OpenAI-style endpoint."""
