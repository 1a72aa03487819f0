"""Sources that are files, with a reader for each format."""
