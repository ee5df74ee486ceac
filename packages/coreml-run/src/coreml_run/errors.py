"""The expected errors. Each is a `manifest_common.ToolError` with a one-line message."""

from manifest_common.errors import ToolError


class PackageError(ToolError):
    """The package is damaged, or is not something that can be run."""


class RunError(ToolError):
    """An op, or Apple's runtime, failed during a prediction."""
