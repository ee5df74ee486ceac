"""The folder around an encoder's package: its tokenizer, its description and its card."""
