"""`predict`, `compare` and `inspect`."""
