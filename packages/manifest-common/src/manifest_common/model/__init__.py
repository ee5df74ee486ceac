"""Hugging Face model folders, on disk and on the Hub, from their headers and configs."""
