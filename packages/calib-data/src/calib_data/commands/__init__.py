"""`build`, `stats` and their library functions."""
