"""A checkpoint as a transformers model that holds one block at a time. Needs `[run]`."""
