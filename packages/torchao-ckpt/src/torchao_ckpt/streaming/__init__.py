"""Quantizing a checkpoint tensor by tensor, without loading its model."""
