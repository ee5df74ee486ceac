"""Which layers are quantized, and how a config says so."""
