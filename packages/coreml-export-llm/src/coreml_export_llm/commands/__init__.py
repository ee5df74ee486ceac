"""`export`, `generate` and `chat`."""
