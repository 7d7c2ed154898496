"""What lies on disk: tars, the index, manifests, and the commit that makes a version."""
