"""Calibration rows that the model writes itself."""
