"""`export` and `generate`."""
