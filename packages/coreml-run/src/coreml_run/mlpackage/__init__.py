"""The package format: opening, validating and saving, with no PyTorch."""
