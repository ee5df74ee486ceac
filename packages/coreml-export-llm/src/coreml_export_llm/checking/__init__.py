"""The saved package against its checkpoint."""
