"""Rounding weights so that their errors cancel on real inputs."""
