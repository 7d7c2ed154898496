"""The folders and dataset configs of kohya's sd-scripts."""
