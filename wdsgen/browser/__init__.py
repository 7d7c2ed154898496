"""`wdsgen browse`: a local server, and the page in `page/` that shows a set and changes it."""
