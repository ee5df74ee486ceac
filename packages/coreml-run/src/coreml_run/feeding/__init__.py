"""Data files and token rows as a package's inputs."""
