"""Records as token ids."""
