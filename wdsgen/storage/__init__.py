"""Bytes by URL: ranges, retries and a cache."""
