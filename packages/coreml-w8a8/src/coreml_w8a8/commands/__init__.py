"""`quantize` and `convert`."""
