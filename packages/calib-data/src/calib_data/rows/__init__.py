"""The chosen records as rows, and their file formats."""
