"""The Hugging Face Hub: download links, and many changes in one commit."""
