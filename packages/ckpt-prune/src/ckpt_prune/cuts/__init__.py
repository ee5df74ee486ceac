"""Which layers go, and the checkpoint that this leaves."""
