"""Rounding one weight, and torchao's tensors for the result."""
