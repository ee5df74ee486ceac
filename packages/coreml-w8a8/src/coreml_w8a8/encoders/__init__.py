"""Hugging Face encoders as float16 ML Programs: families, the program, rows to check on."""
