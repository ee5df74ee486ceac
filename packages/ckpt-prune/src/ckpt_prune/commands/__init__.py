"""`measure`, `validate`, `score` and `prune`."""
