"""Writing a planned cut at disk speed."""
