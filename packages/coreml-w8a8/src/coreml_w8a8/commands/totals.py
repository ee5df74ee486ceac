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
    from ckpt_run.step import Step
    from coreml_w8a8.planning.source import Source


def expect_package_total(step: Step, source: Source, device: str) -> None:
    from coreml_run.mlpackage import metadata

    layout, name = source.layout, source.package.name
    if layout is None:
        step.skip_total(f"{name} takes no tokens, so it has no original to run")
        return
    task: Any = "causal" if layout.is_language_model else source.package.metadata.get(metadata.TASK)
    pooling = _converted_pooling(step.source) if task == "embed" else None
    step.expect_total(device, task=task, pooling=pooling, length=layout.context)
    if step.total and task == "embed" and pooling is None:
        step.skip_total(f"the pooling modules that {name} was made with are gone")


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
