"""The statistics pass: each site's lowest and highest value per channel, over real tokens."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from coreml_run.mlpackage.graph import Op
from coreml_w8a8.measuring.calibration import ModelCall, Sample
from coreml_w8a8.measuring.execution import Runner
from coreml_w8a8.measuring.targets import real_rows
from coreml_w8a8.planning.dataflow import Array
from coreml_w8a8.planning.grids import LARGEST
from coreml_w8a8.planning.placement import Site


@dataclass(frozen=True)
class Range:
    low: Tensor
    high: Tensor

    def __or__(self, other: Range) -> Range:
        return Range(torch.minimum(self.low, other.low), torch.maximum(self.high, other.high))

    @property
    def magnitude(self) -> Tensor:
        return torch.maximum(-self.low, self.high)


def positions(value: Tensor, axis: int, real: Array | None) -> Tensor:
    """[positions, channels], without padding where the shape shows which positions those are."""
    value = value.movedim(axis, -1)
    rows = value.reshape(-1, value.shape[-1])
    if real is None or real.all():
        return rows
    if len(rows) == real.size:
        return real_rows(rows, real)
    token_axes = [dim for dim, size in enumerate(value.shape[:-1]) if size == real.size]
    if len(token_axes) != 1:
        return rows
    return real_rows(value.movedim(token_axes[0], 0), real).reshape(-1, value.shape[-1])


@torch.inference_mode()
def measure_ranges(
    runner: Runner, sites: Sequence[Site], samples: Iterable[Sample]
) -> dict[Site, Range]:
    by_tensor = {site.tensor: site for site in sites}
    types = runner.model.function.types
    # Values are seen as they are made and then freed, so only the last have to be outputs.
    leaves = _leaves(runner, set(by_tensor))
    ranges: dict[Site, Range] = {}
    pending: list[ModelCall] = []  # The first is the step that is running.

    def observe(op: Op | None, name: str, value: Tensor) -> None:
        site = by_tensor[name]
        rows = positions(value, site.axis, pending[0].real)
        if types[name].shape[site.axis] is None:
            rows = rows.reshape(-1, 1)
        if rows.numel():
            found = Range(rows.amin(0), rows.amax(0))
            if not site.layers:
                # Apple's placement reaches masks. Their -infinity is no fault of the model.
                found = Range(found.low.clamp_min(-LARGEST), found.high.clamp_min(-LARGEST))
            ranges[site] = ranges[site] | found if site in ranges else found

    for sample in samples:
        pending[:] = sample.steps
        for _ in runner.run(sample, leaves, observe=observe, watch=by_tensor):
            del pending[0]
        if (
            not torch.cat([end for r in ranges.values() for end in (r.low, r.high)])
            .isfinite()
            .all()
        ):
            broken = next(s for s, r in ranges.items() if not r.magnitude.isfinite().all())
            runner.blame(sample, broken.tensor)
    return {site: Range(r.low.cpu(), r.high.cpu()) for site, r in ranges.items()}


def _leaves(runner: Runner, tensors: set[str]) -> list[str]:
    """Those of `tensors` from which none of the others is computed."""
    behind: set[str] = set()
    for op in reversed(runner.model.function.block.ops):
        if any(value.name in tensors or value.name in behind for value in op.outputs):
            behind.update(op.reads())
    return sorted(tensors - behind)
