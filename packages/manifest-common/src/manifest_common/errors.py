"""Expected errors and their exit codes."""

from importlib.util import find_spec


class ToolError(Exception):
    """Bad input or a failure. The message is one line that names the cause and the fix."""

    exit_code = 1


class UsageError(ToolError):
    """Options that make no sense, alone or together."""

    exit_code = 2


class InputError(ToolError):
    """The data, state or options do not fit the model."""


def require_extra(tool: str, extra: str, purpose: str, *modules: str) -> None:
    """Refuse `purpose` unless the modules of an optional extra are installed. Imports nothing."""
    missing = [name for name in modules if find_spec(name) is None]
    if missing:
        raise ToolError(
            f"{purpose} needs {' and '.join(missing)}; install the [{extra}] extra: "
            f"add './packages/{tool}[{extra}]' to the command that installed the tool"
        )
