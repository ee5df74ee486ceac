"""Expected errors and their exit codes."""

from importlib.util import find_spec
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from manifest_common.manifest import Manifest


class ToolError(Exception):
    """Bad input or a failure. The message is one line that names the cause and the fix."""

    exit_code = 1


class UsageError(ToolError):
    """Options that make no sense, alone or together."""

    exit_code = 2


class CheckFailed(ToolError):
    """A check was missed. `manifest` describes the rejected result, where one was kept."""

    exit_code = 3

    def __init__(self, message: str, manifest: "Manifest | None" = None) -> None:
        super().__init__(message)
        self.manifest = manifest


def require_extra(tool: str, extra: str, purpose: str, *modules: str) -> None:
    """Refuse `purpose` unless the modules of an optional extra are installed. Imports nothing."""
    missing = [name for name in modules if find_spec(name) is None]
    if missing:
        raise ToolError(
            f"{purpose} needs {' and '.join(missing)}; install the [{extra}] extra: "
            f"pip install ./packages/manifest-common './packages/{tool}[{extra}]'"
        )
