"""Carry out a plan: read each tensor, quantize or copy it, and write it."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from ckpt_run.format.records import some, stored_name
from ckpt_run.format.schemes import FLOAT8_DYNAMIC, INT4, Scheme
from ckpt_run.model.shards import copy_files
from ckpt_run.resources import LIBRARY_BYTES, Needs
from ckpt_run.rounding.calibration import calibrate_int4
from ckpt_run.running.tensor_files import DTYPES, TensorWriter, read_tensor, slabs
from manifest_common import Output, Row, ToolError
from manifest_common.disk.files import write_json
from manifest_common.model.layout import CONFIG
from manifest_common.terminal import console
from torchao_ckpt.numerics import backend
from torchao_ckpt.streaming.file_plan import Plan
from torchao_ckpt.streaming.workers import for_each_tensor, worker_count

# What a worker holds of a tensor: a slab as read, rounded and restored, and its heap's leavings.
_WORKER_BYTES = 64 * 2**20
_WHOLE_COPIES = 3


@dataclass(frozen=True)
class Written:
    """The plan as it was carried out, and what the manifest adds."""

    plan: Plan
    results: dict[str, Any]


def streaming_needs(plan: Plan, device: torch.device) -> Needs:
    """Of writing tensor by tensor, and of reading back."""
    whole = [layer.nbytes for layer, used in plan.selection.chosen.items() if _goes_whole(used)]
    worker = _WORKER_BYTES + _WHOLE_COPIES * max(whole, default=0)
    return Needs(memory_bytes=LIBRARY_BYTES + worker_count(device) * worker)


def write_uniform(plan: Plan, rows: Sequence[Row], out: Output, device: torch.device) -> Written:
    """A type that fills no budget. With `rows`, int4 uses GPTQ."""
    if not rows:
        write_checkpoint(plan, out.staging, device, ())
        return Written(plan, {})
    int4 = [name for name, used in plan.quantized.items() if used.type is INT4]
    rounded = _calibrated_int4(plan, int4, rows, out.path.parent, device)
    calibrated = write_checkpoint(plan, out.staging, device, rounded)
    missed = [name for name in int4 if name not in calibrated]
    if missed:
        console.note(f"rounded without calibration, being outside the text blocks: {some(missed)}")
    return Written(plan, {"uncalibrated": missed})


def write_checkpoint(
    plan: Plan,
    folder: Path,
    device: torch.device,
    rounded: Iterable[tuple[str, backend.Parts]],
) -> set[str]:
    """Write the planned checkpoint into `folder`. Returns the weights that `rounded` gave."""
    checkpoint = plan.source
    copy_files(checkpoint.source, checkpoint.source.side_files(), folder)
    if plan.config != checkpoint.config:
        write_json(folder / CONFIG, plan.config)
    writer = TensorWriter(folder, plan.shards, plan.metadata)

    def put(name: str, parts: backend.Parts) -> None:
        backend.require_finite_scales(name, parts)
        for part, tensor in parts.items():
            writer.append(stored_name(name, part), tensor)

    calibrated = set()
    for name, parts in rounded:
        put(name, parts)
        calibrated.add(name)

    def convert(name: str) -> None:
        source = checkpoint.tensors[name]
        if copy := plan.copied.get(name):
            for slab in slabs(source):
                writer.append(name, read_tensor(source, slab).to(DTYPES[copy.dtype]))
            return
        scheme = plan.quantized[name]
        pieces = [slice(None)] if _goes_whole(scheme) else slabs(source)
        for slab in pieces:
            weight = read_tensor(source, slab).to(device, plan.dtype)
            put(name, backend.round_weight(weight, scheme))

    remaining = [name for name in (*plan.copied, *plan.quantized) if name not in calibrated]
    for_each_tensor(convert, remaining, "Quantizing", device)
    writer.finish()
    return calibrated


def _calibrated_int4(
    plan: Plan, names: list[str], rows: Sequence[Row], scratch: Path, device: torch.device
) -> Iterator[tuple[str, backend.Parts]]:
    scheme, reached = plan.selection.scheme, False
    rounded = calibrate_int4(plan.source, rows, names, scheme.group_size, device, scratch=scratch)
    for name, parts in rounded:
        reached = True
        yield name, backend.tile_pack(parts) if scheme.tile_packed else parts
    if not reached:
        raise ToolError("the calibration rows reach none of the selected layers")


def _goes_whole(scheme: Scheme) -> bool:
    """With one scale or tiling for all rows, no run of them can be quantized apart."""
    return scheme.tile_packed or scheme.type is FLOAT8_DYNAMIC
