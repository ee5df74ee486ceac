"""Decoding a stored matrix some rows at a time, and the ops that need no more of it than that.

A streamed product takes 16 MiB of its matrix at a time, and a lookup only its rows. A sparse
weight, or one that another op reads, is decoded whole and then dropped. Weights inside a loop or a
branch are kept.
"""

from __future__ import annotations

import math
import threading
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import cache
from typing import Any

import torch
from torch import Tensor

from ckpt_run.running import products
from coreml_run.engine.binding import argument, signature
from coreml_run.engine.opdef import Context
from coreml_run.engine.ops import OPS
from coreml_run.engine.ops.convolution import conv
from coreml_run.engine.ops.indexing import checked_indices
from coreml_run.engine.ops.linear import linear, matmul
from coreml_run.engine.schedule import Binding
from coreml_run.engine.tensors import Precision, borrowed, carrier, conformer
from coreml_run.mlpackage.graph import Constant, Op, ValueType

# In elements. A piece is decoded at once, and its temporaries stay in the processor's cache.
# A slab is multiplied at once, and is large enough for the product to run at full speed.
_PIECE = 2**19
_SLAB = 2**22
# For each op that decodes rows independently: its data, then what may vary from row to row.
_BY_ROW = {
    "cast": ("x",),
    "constexpr_cast": ("source_val",),
    "constexpr_affine_dequantize": ("quantized_data", "scale", "zero_point"),
    "constexpr_blockwise_shift_scale": ("data", "scale", "offset"),
    "constexpr_lut_to_dense": ("indices", "lut"),
    "dequantize": ("input", "scale", "zero_point"),
}
_scratch = threading.local()


@dataclass(frozen=True)
class Weight:
    """A constant that stays in its file, or in float16, and is widened as it is used."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    device: torch.device
    decode: Callable[[int, Tensor], object]
    """`decode(start, out)` fills `out` with the rows from `start` on."""
    half: Tensor | None = None
    """All of it as a float16 matrix, for products that are declared float16 throughout."""

    def __len__(self) -> int:
        return self.shape[0]

    @property
    def width(self) -> int:
        return math.prod(self.shape[1:])

    def rows(self, start: int, stop: int, memory: Tensor | None = None) -> Tensor:
        """Decode some rows, into new memory or into the start of a flat tensor."""
        size = (stop - start) * self.width
        if memory is None:
            memory = torch.empty(size, dtype=self.dtype, device=self.device)
        out = memory[:size].view(-1, *self.shape[1:])
        step = max(_PIECE // self.width, 1)
        for first in range(0, len(out), step):
            self.decode(start + first, out[first : first + step])
        return out

    def in_half(self) -> Weight:
        """The same weight, decoded once into float16."""
        with torch.inference_mode(False):
            values = self.rows(0, len(self), torch.empty(math.prod(self.shape), dtype=torch.half))

        def widen(start: int, out: Tensor) -> None:
            out.copy_(values[start : start + len(out)])

        return replace(self, decode=widen, half=values.flatten(1))


@dataclass(frozen=True)
class WeightReader:
    """Finds how to decode a block's constants by rows."""

    constants: Mapping[str, Op]
    whole: Callable[[Binding], Any]
    """Decodes all of a constant."""
    device: torch.device
    precision: Precision

    def weight(self, binding: Binding | None) -> Weight | None:
        """None for a constant that can only be decoded whole, such as a sparse one."""
        if not isinstance(binding, str):
            return None if binding is None else self._stored(binding)
        op = self.constants[binding]
        if op.type == "const":
            return self.weight(op.input("val"))
        return self._compressed(op) if op.type in _BY_ROW else None

    def _stored(self, constant: Constant) -> Weight | None:
        def decode(start: int, out: Tensor) -> None:
            first = start * (out.numel() // len(out))
            with constant.elements(first, first + out.numel()) as values:
                out.copy_(borrowed(values).view(out.shape))

        return self._weight(constant.type, decode)

    def _compressed(self, op: Op) -> Weight | None:
        keep_freed_memory()
        row, declared = OPS[op.type], op.outputs[0].type
        passing = signature(row.function).passing
        data_name, *varying = _BY_ROW[op.type]
        data = self.weight(op.input(data_name))
        conform = None if row.exact else conformer(declared, self.precision)
        given = {name: bound[0] for name, bound in op.inputs.items() if bound and name != data_name}
        shared = {
            name: argument(passing[name], [self.whole(binding)])
            for name, binding in given.items()
            if name not in varying
        }
        parts: dict[str, Weight] = {}
        count = (declared.shape[0] or 0) if declared.shape else 1

        def decode(start: int, out: Tensor) -> None:
            assert data is not None
            stop = start + len(out)
            arguments = shared | {n: _spread(p, count, start, stop) for n, p in parts.items()}
            if "shape" in shared:
                arguments["shape"] = list(out.shape)
            each = len(data) // count
            result = row.function(**arguments, **{data_name: data.rows(start * each, stop * each)})
            out.copy_(conform(result) if conform else result)

        weight = self._weight(declared, decode)
        if data is None or weight is None:
            return None
        # Before iOS 18 a palette serves the whole tensor, and its indices are packed in bytes.
        packed = "shape" in shared
        along_rows = not packed and (
            "axis" not in passing or shared.get("axis", 0) in (0, -len(weight.shape))
        )
        for name in given.keys() & set(varying):
            part = self.weight(given[name]) if along_rows else None
            if part is not None and len(part) > 1:
                parts[name] = part
            elif part is None and along_rows and self.whole(given[name]).dim():
                return None
            else:
                shared[name] = self.whole(given[name])

        if packed:
            bits = weight.width * (len(shared["lut"]) - 1).bit_length()
            fits = bits % 8 == 0 and data.shape == (count * bits // 8,)
            fits = fits and shared["shape"] == list(weight.shape)
        else:
            shape = list(data.shape)
            if (lut := parts.get("lut", shared.get("lut"))) is not None and lut.shape:
                shape[shared.get("vector_axis", -1) % len(shape)] *= lut.shape[-1]
            fits = tuple(shape) == weight.shape and len(data) == count
        return weight if fits and all(count % len(p) == 0 for p in parts.values()) else None

    def _weight(self, declared: ValueType, decode: Callable[[int, Tensor], None]) -> Weight | None:
        shape = tuple(n or 0 for n in declared.shape)
        if declared.kind != "tensor" or declared.dtype == "string" or not (shape and all(shape)):
            return None
        return Weight(shape, carrier(declared.dtype), self.device, decode)


@cache
def keep_freed_memory() -> None:
    """Stop glibc from returning each piece's temporaries to the system, which doubles the time.

    It keeps twice the largest block freed so far, counting blocks under 32 MiB.
    """
    torch.empty(30 * 2**20, dtype=torch.uint8)


def _spread(part: Weight, rows: int, start: int, stop: int) -> Tensor:
    """Each row's own scale or palette, where a group of rows may share one."""
    group = rows // len(part)
    values = part.rows(start // group, math.ceil(stop / group))
    if group == 1:
        return values
    return values[torch.arange(start, stop, device=part.device) // group - start // group]


def _by_slabs(x: Tensor, weight: Weight, product: Callable[[Tensor, slice], Tensor]) -> Tensor:
    """Join the products of `x` with each slab of the weight's rows."""
    step = max(_SLAB // weight.width // 64, 1) * 64
    # Autograd keeps each slab. Otherwise one buffer serves them all: fresh pages cost more to
    # fault in than to fill.
    memory = None if x.requires_grad else _buffer(min(step, len(weight)) * weight.width, weight)
    result = None
    for start in range(0, len(weight), step):
        stop = min(start + step, len(weight))
        part = product(weight.rows(start, stop, memory), slice(start, stop))
        if step >= len(weight):
            return part
        if result is None:
            # It is rounded to float16 next. Doing that here spares a head tens of fresh megabytes.
            rounds = weight.half is not None and not part.requires_grad
            dtype = torch.half if rounds else part.dtype
            result = part.new_empty(*part.shape[:-1], len(weight), dtype=dtype)
        result[..., start:stop] = part
    assert result is not None
    return result


def _buffer(size: int, like: Weight) -> Tensor:
    held: Tensor | None = getattr(_scratch, "buffer", None)
    if held is None or len(held) < size or (held.dtype, held.device) != (like.dtype, like.device):
        with torch.inference_mode(False):
            held = _scratch.buffer = torch.empty(size, dtype=like.dtype, device=like.device)
    return held


def _is_one_row(x: Tensor, weight: Weight) -> bool:
    return x.numel() == weight.shape[1] and not x.requires_grad


def _linear(x: Tensor, weight: Weight, bias: Tensor | None = None) -> Tensor:
    if weight.half is not None and _is_one_row(x, weight):
        return products.half_row(x, weight.half, bias)
    offsets = None if bias is None else bias.expand(len(weight))
    return _by_slabs(
        x, weight, lambda slab, rows: linear(x, slab, None if offsets is None else offsets[rows])
    )


def _conv(x: Tensor, weight: Weight, bias: Tensor | None = None, **settings: Any) -> Tensor:
    if settings.get("groups", 1) != 1:
        return conv(x, weight.rows(0, len(weight)), bias, **settings)
    if weight.half is not None and _is_one_row(x, weight) and not any(settings.get("pad", ())):
        return products.half_row(x.movedim(1, -1), weight.half, bias).movedim(-1, 1)

    def channels(slab: Tensor, rows: slice) -> Tensor:
        return conv(x, slab, None if bias is None else bias[rows], **settings).movedim(1, -1)

    return _by_slabs(x, weight, channels).movedim(-1, 1)


def _matmul(x: Tensor, y: Weight, transpose_x: bool = False, transpose_y: bool = False) -> Tensor:
    if not transpose_y or len(y.shape) != 2:
        return matmul(x, y.rows(0, len(y)), transpose_x, transpose_y)
    return _by_slabs(x, y, lambda slab, _: matmul(x, slab, transpose_x, True))


def _gather(
    ctx: Context,
    x: Weight,
    indices: Tensor,
    axis: int = 0,
    batch_dims: int = 0,
    validate_indices: bool = False,
) -> Tensor:
    if axis % len(x.shape) or batch_dims or not indices.numel():
        return OPS["gather"].function(ctx, x.rows(0, len(x)), indices, axis, batch_dims)  # type: ignore[no-any-return]
    wanted, places = checked_indices(ctx, indices, len(x)).unique(return_inverse=True)
    after_gaps = (wanted.diff() > 1).nonzero().flatten().cpu() + 1
    runs = wanted.tensor_split(after_gaps)  # of consecutive rows, each read at once
    return torch.cat([x.rows(int(run[0]), int(run[-1]) + 1) for run in runs])[places]


STREAMING: dict[str, tuple[str, Callable[..., Tensor]]] = {
    "conv": ("weight", _conv),
    "gather": ("x", _gather),
    "linear": ("weight", _linear),
    "matmul": ("y", _matmul),
}
"""For each op that can do with part of a weight: its parameter, and the form that takes one."""
