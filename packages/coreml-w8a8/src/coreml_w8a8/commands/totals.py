"""Set up the total of a package: against which model, for which task, and on what."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import suppress
from typing import TYPE_CHECKING, Any

from ckpt_run.model.pooling import Pooling, read_pooling
from manifest_common import Check, ToolError
from manifest_common.manifest import Input
from manifest_common.model.source import locate_model

if TYPE_CHECKING:
    from ckpt_run.limits import TotalLimits
    from ckpt_run.measuring.total import Total
    from coreml_w8a8.planning.source import Source
    from manifest_common.artifacts.rows import Rows


def package_total(
    described: Input,
    source: Source,
    limits: TotalLimits,
    data: Rows | None,
    calibration: Sequence[Rows | Input],
    device: str,
) -> Total:
    """`described` is the package with its lineage."""
    from ckpt_run.measuring.total import Total
    from coreml_run.mlpackage import metadata

    layout = source.layout
    task: Any = source.package.metadata.get(metadata.TASK)
    if layout and layout.is_language_model:
        task = "causal"
    pooling = _converted_pooling(described) if task == "embed" else None
    total = Total(
        described,
        limits,
        data=data,
        calibration=calibration,
        task=task,
        pooling=pooling,
        length=layout.context if layout else None,
        device=device,
        extra=("coreml-w8a8", "convert"),
    )
    if layout is None:
        total.skip(f"{source.package.name} takes no tokens, so it has no original to run")
    elif task == "embed" and pooling is None and not total.skipped:
        total.skip(f"the pooling modules that {source.package.name} was made with are gone")
    return total


def _converted_pooling(described: Input) -> Pooling | None:
    """The modules that `convert` recorded, from the original or else from the model it read."""
    if (made := described.manifest) is None:
        return None
    for item in (described.origin(), *(i for i in made.inputs if i.role == "model")):
        with suppress(ToolError):
            found = read_pooling(locate_model(item.hub_id or item.path or "", item.revision))
            recorded = (found := found or Pooling()).describe()
            if all(made.results.get(key, value) == value for key, value in recorded.items()):
                return found
    return None


def own_loss(checks: Sequence[Check]) -> float | None:
    """What a step lost against its own input: KL, or one less the cosine."""
    values = {check.name: check.value or 0.0 for check in checks}
    return values.get("kl", 1 - values["cosine"] if "cosine" in values else None)
