"""What passes between the tools: manifests, safe output, calibration rows, checkpoint headers."""

from typing import TYPE_CHECKING

from manifest_common.lazy import lazy_exports

if TYPE_CHECKING:
    from manifest_common.checkpoint import Checkpoint as Checkpoint
    from manifest_common.checkpoint import open_checkpoint as open_checkpoint
    from manifest_common.errors import CheckFailed as CheckFailed
    from manifest_common.errors import ToolError as ToolError
    from manifest_common.errors import UsageError as UsageError
    from manifest_common.manifest import Check as Check
    from manifest_common.manifest import Manifest as Manifest
    from manifest_common.manifest import read_manifest as read_manifest
    from manifest_common.output import Output as Output
    from manifest_common.rows import Row as Row
    from manifest_common.rows import read_rows as read_rows
    from manifest_common.verification import verify as verify

_EXPORTS = {
    "Check": "manifest",
    "CheckFailed": "errors",
    "Checkpoint": "checkpoint",
    "Manifest": "manifest",
    "Output": "output",
    "Row": "rows",
    "ToolError": "errors",
    "UsageError": "errors",
    "open_checkpoint": "checkpoint",
    "read_manifest": "manifest",
    "read_rows": "rows",
    "verify": "verification",
}
__all__ = list(_EXPORTS)
__getattr__ = lazy_exports(__name__, _EXPORTS)
