"""The files around the asset: metadata, tokenizer and card."""
