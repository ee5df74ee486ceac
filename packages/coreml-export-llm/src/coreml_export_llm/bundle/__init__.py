"""The folder around a package."""
