"""A model folder beyond its headers: its text and pooling settings, and laying out a new one."""
