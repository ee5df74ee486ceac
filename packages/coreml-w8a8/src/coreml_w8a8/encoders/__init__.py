"""Hugging Face encoders as float16 ML Programs: families, pooling, the program, its check."""
