"""A folder that `export` wrote, as a source."""
