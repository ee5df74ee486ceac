"""The type that merged weights are stored in, and writing them."""

from collections.abc import Mapping
from dataclasses import dataclass

import torch

from ckpt_run.merging.arithmetic import Merged
from ckpt_run.model.shards import plan_shards
from ckpt_run.resources import LIBRARY_BYTES, Needs
from ckpt_run.running.tensor_files import DTYPES, TensorWriter
from ckpt_run.weights import FLOAT_TYPES
from manifest_common import Checkpoint, Output, ToolError
from manifest_common.model.headers import TensorSpec
from manifest_common.terminal import console

_LEAST_KEPT = 0.98


@dataclass(frozen=True)
class Storage:
    """`code` replaces the base's `usual` type, and keeps the share `kept` of the update."""

    usual: str
    code: str
    kept: float


def choose_storage(tensors: Mapping[str, Merged], base: Checkpoint, code: str | None) -> Storage:
    floats = [tensor for tensor in base.tensors.values() if tensor.dtype in FLOAT_TYPES]
    if not floats:
        raise ToolError(f"{base.source.name} has no bfloat16, float16 or float32 tensors")
    usual = max(floats, key=lambda tensor: tensor.numel).dtype
    kept = _share_kept(tensors, base, DTYPES[code or usual])
    if not code and kept < _LEAST_KEPT:
        console.note(f"writing float32: the base's type would keep {kept:.0%} of the update")
        return Storage(usual, "F32", _share_kept(tensors, base, torch.float32))
    return Storage(usual, code or usual, kept)


def _share_kept(tensors: Mapping[str, Merged], base: Checkpoint, dtype: torch.dtype) -> float:
    """A step under half the spacing of a type rounds away. Each tensor's first rows tell."""
    along = whole = 0.0
    for name, after in tensors.items():
        before = Merged(base.tensors.get(name, after.stored))
        if before == after or before.stored.shape[1:] != after.stored.shape[1:]:
            continue
        old, new = (next(side.pieces()).float().flatten() for side in (before, after))
        old, new = old[: len(new)], new[: len(old)]
        along += float((new.to(dtype).float() - old) @ (new - old))
        whole += float((new - old).square().sum())
    return along / whole if whole else 1.0


def write_weights(
    tensors: Mapping[str, Merged], base: Checkpoint, storage: Storage, out: Output, shard_bytes: int
) -> int:
    """Returns how many tensors are not the base's own."""

    def spec_of(name: str, tensor: Merged) -> TensorSpec:
        held = base.tensors.get(name, tensor.stored).dtype
        # One that the base holds in a type of its own, such as a norm, stays so.
        follows = held == storage.usual or (name not in base.tensors and held in FLOAT_TYPES)
        return TensorSpec(name, storage.code if follows else held, tensor.stored.shape)

    specs = [spec_of(*item) for item in tensors.items()]
    Needs(sum(spec.nbytes for spec in specs), memory_bytes=LIBRARY_BYTES).require(out.path)
    shards = plan_shards(([spec] for spec in specs), shard_bytes)
    writer, changed = TensorWriter(out.staging, shards, {"format": "pt"}), 0
    for spec in console.track(specs, "Merging"):
        tensor = tensors[spec.name]
        is_new = tensor.changes or tensor.stored != base.tensors.get(tensor.stored.name)
        if is_new:
            changed += 1
        for piece in tensor.pieces():
            if is_new and not piece.isfinite().all():
                raise ToolError(f"{spec.name} is not finite after the merge; did training diverge?")
            values = piece.to(DTYPES[spec.dtype])
            if values.dtype == torch.float16 and (values.isinf() & piece.isfinite()).any():
                raise ToolError(f"{spec.name} overflows float16; use --dtype float32")
            writer.append(spec.name, values)
    writer.finish()
    return changed
