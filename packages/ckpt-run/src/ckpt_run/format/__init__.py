"""The torchao-ckpt format, from headers alone: its types, metadata, records and errors."""
