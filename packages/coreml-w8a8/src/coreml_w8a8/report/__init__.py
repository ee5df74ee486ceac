"""What a run found, for the manifest and as a page."""
