"""What the sources of loose image and video files share."""
