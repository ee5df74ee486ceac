"""Hugging Face encoders as float16 ML Programs, written against coreml-export-llm's graph."""
