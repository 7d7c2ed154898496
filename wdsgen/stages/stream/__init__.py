"""What a plain pipeline does in place of a Loader's index and plan: read tars, and batch from buffers."""
