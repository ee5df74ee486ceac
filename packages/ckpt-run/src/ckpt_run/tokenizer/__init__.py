"""A model folder's tokenizer, stop tokens and chat template. Nothing here needs torch."""
