"""Cutting the vocabulary: which tokens stay, and every file that names or counts them."""
