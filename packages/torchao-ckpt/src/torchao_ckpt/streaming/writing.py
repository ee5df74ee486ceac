"""Carry out a plan: read each tensor, quantize or copy it, and write it."""

from collections.abc import Iterable, Iterator
from pathlib import Path

import torch

from ckpt_run.format.records import stored_name
from ckpt_run.format.schemes import FLOAT8_DYNAMIC, INT4, Scheme
from ckpt_run.model.shards import copy_files
from ckpt_run.rounding.calibration import calibrate_int4
from ckpt_run.running.tensor_files import DTYPES, ShardWriter, read_tensor, slabs
from manifest_common import Checkpoint, ToolError
from manifest_common.artifacts.rows import Rows
from manifest_common.disk.files import write_json
from manifest_common.model.headers import TensorInfo
from manifest_common.model.layout import CONFIG
from torchao_ckpt.numerics import backend
from torchao_ckpt.streaming.file_plan import Plan
from torchao_ckpt.streaming.workers import for_each_tensor


def write_checkpoint(
    checkpoint: Checkpoint,
    plan: Plan,
    folder: Path,
    device: torch.device,
    rounded: Iterable[tuple[str, backend.Parts]],
) -> set[str]:
    """Write the planned checkpoint into `folder`. Returns the weights that `rounded` gave."""
    copy_files(checkpoint.source, checkpoint.source.side_files(), folder)
    if plan.config != checkpoint.config:
        write_json(folder / CONFIG, plan.config)
    writer = ShardWriter(folder, plan.shards, plan.metadata)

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
        for slab in _independent_slabs(source, plan.quantized[name]):
            weight = read_tensor(source, slab).to(device, plan.dtype)
            put(name, backend.round_weight(weight, plan.quantized[name]))

    remaining = [name for name in (*plan.copied, *plan.quantized) if name not in calibrated]
    for_each_tensor(convert, remaining, "Quantizing", device)
    writer.finish()
    return calibrated


def calibrated_int4(
    checkpoint: Checkpoint, plan: Plan, rows: Rows, device: torch.device
) -> Iterator[tuple[str, backend.Parts]]:
    scheme, name = plan.selection.scheme, None
    names = [name for name, used in plan.quantized.items() if used.type is INT4]
    for name, parts in calibrate_int4(checkpoint, rows, names, scheme.group_size, device):
        yield name, backend.tile_pack(parts) if scheme.tile_packed else parts
    if name is None:
        raise ToolError(f"the rows in {rows.name} reach none of the selected layers")


def _independent_slabs(source: TensorInfo, scheme: Scheme) -> list[slice]:
    """Runs of rows that can be quantized apart. One scale or tiling for all rows allows none."""
    whole = scheme.tile_packed or scheme.type is FLOAT8_DYNAMIC
    return [slice(None)] if whole else list(slabs(source))
