"""What passes between the tools: manifests, safe output, calibration rows, checkpoint headers."""

from typing import TYPE_CHECKING

from manifest_common.lazy import lazy_exports

if TYPE_CHECKING:
    from manifest_common.artifacts.output import Output as Output
    from manifest_common.artifacts.rows import Row as Row
    from manifest_common.artifacts.rows import read_rows as read_rows
    from manifest_common.artifacts.verification import verify as verify
    from manifest_common.errors import ToolError as ToolError
    from manifest_common.errors import UsageError as UsageError
    from manifest_common.manifest import Check as Check
    from manifest_common.manifest import CheckFailed as CheckFailed
    from manifest_common.manifest import Manifest as Manifest
    from manifest_common.manifest import read_manifest as read_manifest
    from manifest_common.model.checkpoint import Checkpoint as Checkpoint
    from manifest_common.model.checkpoint import open_checkpoint as open_checkpoint

__all__, __getattr__ = lazy_exports(__name__)
