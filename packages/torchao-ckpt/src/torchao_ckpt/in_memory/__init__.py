"""Quantizing, saving and loading a module."""
