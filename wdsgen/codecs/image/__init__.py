"""Pictures, and what goes with them: loss masks, further images and size conditioning."""
