"""A stand-in for OCI Data Science."""
