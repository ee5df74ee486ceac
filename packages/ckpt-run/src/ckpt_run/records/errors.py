"""The fault of a single row."""


class BadRow(Exception):
    """One row cannot be used. Whoever knows its file and line reports it."""
