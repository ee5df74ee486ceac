"""`quantize`, `dequantize`, `inspect` and `compare`."""
