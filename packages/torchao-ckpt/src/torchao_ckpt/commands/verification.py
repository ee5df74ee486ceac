"""Read a written checkpoint back, and measure its tensors and its outputs against the source's."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from ckpt_run.format.records import QuantizedWeight, contents_of, some
from ckpt_run.measuring.comparison import measure
from ckpt_run.running.tensor_files import read_tensor, slabs
from ckpt_run.step import Step
from manifest_common import Check, Checkpoint, ToolError
from manifest_common.model.headers import TensorInfo
from manifest_common.terminal import console
from torchao_ckpt.commands.options import Quantize
from torchao_ckpt.streaming.file_plan import Plan
from torchao_ckpt.streaming.restoring import restored_rows
from torchao_ckpt.streaming.workers import for_each_tensor

_FLOATS = ("F16", "BF16", "F32", "F64")


@dataclass(frozen=True)
class Readback:
    """`errors` has ‖stored - source‖ / ‖source‖ for each quantized weight that is finite."""

    errors: dict[str, float]
    non_finite: list[str]


def read_back(source: Checkpoint, written: Checkpoint, device: torch.device) -> Readback:
    contents = contents_of(written)

    def error_of(name: str) -> float:
        if weight := contents.quantized.get(name):
            return round(_relative_error(source.tensors[name], written, weight, device), 5)
        return 0.0 if _check_copy(source.tensors[name], written.tensors[name]) else math.nan

    names = [*contents.plain, *contents.quantized]
    errors = dict(zip(names, for_each_tensor(error_of, names, "Checking", device), strict=True))
    return Readback(
        {name: errors[name] for name in contents.quantized if math.isfinite(errors[name])},
        [name for name in names if not math.isfinite(errors[name])],
    )


def _relative_error(
    source: TensorInfo, written: Checkpoint, weight: QuantizedWeight, device: torch.device
) -> float:
    noise = signal = 0.0
    for slab, chunks in restored_rows(written, weight, device):
        original, start = read_tensor(source, slab).to(device), 0
        for values in chunks:
            exact = original[start : start + len(values)].float().flatten()
            start += len(values)
            miss = values.flatten().sub_(exact)
            noise += float(miss.dot(miss))
            signal += float(exact.dot(exact))
    return math.sqrt(noise / signal) if signal else noise


def _check_copy(source: TensorInfo, copy: TensorInfo) -> bool:
    """Require that a copied tensor equals its source. Returns whether it is finite."""
    finite = True
    for slab in slabs(source):
        stored = read_tensor(copy, slab).flatten()
        if not stored.numel():
            continue
        expected = read_tensor(source, slab).flatten().to(stored.dtype)
        if not np.array_equal(expected.view(torch.uint8).numpy(), stored.view(torch.uint8).numpy()):
            raise ToolError(f"{source.name} read back differently from what was written")
        # A lone infinity is an open bound, as the clipping in Gemma 4's towers has.
        if copy.dtype in _FLOATS and (copy.shape or not stored.isinf().all()):
            finite &= all(end.isfinite() for end in stored.aminmax())
    return finite


def check_tensors(
    source: Checkpoint,
    written: Checkpoint,
    plan: Plan,
    device: torch.device,
    max_error: float | None,
) -> tuple[dict[str, Any], list[Check]]:
    readback = read_back(source, written, device)
    errors = readback.errors
    checks = [Check.at_most("non_finite_tensors", len(readback.non_finite), 0)]
    if readback.non_finite:
        console.warn(f"NaN or infinity in {some(readback.non_finite)}")
    if not errors:
        return {}, checks

    def check(name: str) -> Check:
        limit = plan.quantized[name].type.max_error if max_error is None else max_error
        return Check.at_most("tensor_error", errors[name], limit)

    failed = [name for name in errors if not check(name).passed]
    if failed:
        console.warn(f"too far from the source: {some(failed)}; --exclude leaves a layer as it is")
    worst = max(failed or errors, key=errors.__getitem__)
    mean = round(sum(errors.values()) / len(errors), 5)
    return {"mean": mean, "worst": errors[worst], "worst_tensor": worst}, [*checks, check(worst)]


def check_outputs(step: Step, asked: Quantize, written: Checkpoint, device: torch.device) -> None:
    """Add the total, and the loss against the source if there are rows for that."""
    total, own = step.total, None
    # Against the original, the total gives the same figure, unless a head's cosine is wanted too.
    is_total = (
        total and total.original is step.source and total.reference.task in ("causal", "embed")
    )
    if step.data and not is_total:
        own = measure(step.read_checkpoint(), written, step.data, device)
    found = step.measure_total(written, own.loss if own else None)
    if step.data and is_total and found and found.kinds:
        own = found.kinds["data"]
    if own:
        step.results["fidelity"] = own.to_dict()
        step.checks += own.checks(asked.max_kl, asked.min_cosine)
