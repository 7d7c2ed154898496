"""From samples to fragments."""
