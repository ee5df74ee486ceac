"""Editing the saved program, and the folder around it."""
