"""The format that each matrix takes in the package, and its conversion to that format."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ckpt_run.weights import Floats, Matrix
from coreml_export_llm.options import DEFAULT_GROUP_SIZE, ExportOptions, Weights
from coreml_export_llm.source.tensors import ModuleWeight, Tensors, Tiered, spans_within
from manifest_common import ToolError, UsageError
from manifest_common.model.headers import TensorSpec

# These make one value per head, which decides what the delta rule forgets, and weigh nothing.
_GATES = ("in_proj_a", "in_proj_b")
_ONLY_COPIED: tuple[Weights, ...] = ("palette", "blockwise")
_CARRIED: tuple[Weights, ...] = (*_ONLY_COPIED, "int4", "int8")
_SMALLEST_SCALE = 2.0**-24
_ERROR_STRIDE = 16  # the rounding error is taken on one row in this many

# By module, the int4 that stands in for plain rounding.
Calibrated = Mapping[str, Matrix]


@dataclass(frozen=True)
class Format:
    """``exact`` means that the checkpoint's own integers and scales are carried over."""

    kind: Weights
    group: int
    exact: bool = False

    def least_bytes(self, matrix: ModuleWeight) -> int:
        """What a package spends on the matrix, without its transform or int8's zeros."""
        if self.exact and isinstance(matrix, Tiered):
            layout = matrix.layout
            parts = (part for tier in layout.tiers for part in layout.tier_parts(tier).values())
            return sum(TensorSpec("", *part).nbytes for part in parts)
        count = math.prod(matrix.shape)
        if self.kind == "fp16":
            return 2 * count
        groups = count // self.group
        if self.kind == "int8":
            return count + 2 * groups
        return count // 2 + 2 * groups + groups // 2


@dataclass(frozen=True)
class Policy:
    """``weights`` names the package as a whole. What was not asked for follows the checkpoint."""

    weights: Weights
    asked: Weights | None
    asked_tables: Weights | None
    group_size: int | None

    @classmethod
    def choose(cls, options: ExportOptions, tensors: Tensors) -> Policy:
        found = tensors.stored_formats()
        weights = options.weights or next((kind for kind in _CARRIED if kind in found), "fp16")
        for flag, kind, has in (
            ("--weights", options.weights, found),
            ("--embedding-weights", options.embedding_weights, {tensors.table.stored}),
        ):
            if kind in _ONLY_COPIED and kind not in has:
                engine = kind == "palette" and options.interface == "anemll"
                target = " --target neural-engine" if engine else ""
                raise ToolError(
                    f"{flag} {kind} copies a checkpoint's {kind} weights, and this one has none "
                    f"to copy; make them with `torchao-ckpt quantize --type {kind}{target}`"
                )
        if options.group_size and "int4" not in (weights, options.embedding_weights):
            raise UsageError("--group-size is for int4; add --weights int4")
        asked = None if options.weights in _ONLY_COPIED else options.weights
        return cls(weights, asked, options.embedding_weights, options.group_size)

    def _wanted(self, matrix: ModuleWeight, own: Weights) -> Weights:
        if matrix.is_table:
            if self.asked_tables:
                return own if self.asked_tables in _ONLY_COPIED else self.asked_tables
            if self.weights == "int4":  # a float16 table would be half of a small model
                return "int8" if own == "fp16" else own
        elif matrix.name.endswith(_GATES) and self.asked not in (None, own):
            return "fp16"
        return self.asked or own

    def format(self, matrix: ModuleWeight) -> Format:
        own = _own_format(matrix)
        kind = self._wanted(matrix, own)
        regrouped = kind == "int4" and self.group_size not in (None, matrix.group)
        if kind == own and own != "fp16" and not regrouped:
            return Format(kind, matrix.group, exact=True)
        group = self.group_size or DEFAULT_GROUP_SIZE
        if kind == "int4" and matrix.shape[1] % group == 0:
            return Format("int4", group)
        return Format("fp16" if kind == "fp16" else "int8", matrix.shape[1])

    def require_group_fits(self, formats: Mapping[ModuleWeight, Format]) -> None:
        """A package that is mostly int8 must not be labelled int4, nor a table asked to be so."""
        wanted = [m for m in formats if self._wanted(m, _own_format(m)) == "int4"]
        missed = sum(math.prod(m.shape) for m in wanted if formats[m].kind != "int4")
        tables = self.asked_tables and any(m.is_table and formats[m].kind != "int4" for m in wanted)
        if tables or 2 * missed > sum(math.prod(m.shape) for m in wanted):
            common = math.gcd(*(m.shape[1] for m in wanted))
            sizes = [size for size in range(2, 257) if common % size == 0][-4:]
            raise ToolError(
                f"groups of {self.group_size or DEFAULT_GROUP_SIZE} do not divide the width of "
                f"{'the table' if tables else 'most weights'}; "
                f"--group-size values that do: {', '.join(map(str, sizes)) or 'none'}"
            )

    def notices(self, formats: Mapping[ModuleWeight, Format]) -> Iterator[str]:
        """Each way in which the package's weights are not what the caller may expect."""
        changed = Counter(
            (m.stored, f.kind) for m, f in formats.items() if m.stored != "float" and not f.exact
        )
        for (stored, kind), count in changed.items():
            yield f"{count} {stored} matrices are dequantized, then stored as {kind}."
        undivided = [
            m.name for m, f in formats.items() if f.kind != self._wanted(m, _own_format(m))
        ]
        if undivided:
            yield (
                f"{len(undivided)} matrices, such as {undivided[0]}, are int8: groups of "
                f"{self.group_size or DEFAULT_GROUP_SIZE} do not divide their width."
            )
        rounded = any(m.is_table and f.kind != "fp16" and not f.exact for m, f in formats.items())
        if rounded and not (self.asked or self.asked_tables):
            yield "The embedding table is rounded to int8; --embedding-weights fp16 keeps it."


FLOAT16 = Policy("fp16", "fp16", None, None)
AS_STORED = Policy("fp16", None, None, None)  # floats as float16, and the rest carried over


def _own_format(matrix: ModuleWeight) -> Weights:
    return next((kind for kind in _CARRIED if kind == matrix.stored), "fp16")


class Conversion:
    """A matrix, or some ``rows``, on the way to a weight file. ``data`` must be read first."""

    def __init__(
        self,
        matrix: ModuleWeight,
        target: Format,
        rows: range | None = None,
        calibrated: Matrix | None = None,
    ) -> None:
        self.matrix, self.target = matrix, target
        self._rows = rows or range(matrix.shape[0])
        self.calibrated = calibrated
        self.rounded_scales = False
        self.squared_error = self.squared_size = 0.0
        self._scales: list[NDArray[Any]] = []
        self._zeros: list[NDArray[Any]] = []
        self.has_zeros = target.kind == "int4"
        if target.kind == "int8" and target.exact:
            zeros = matrix.zeros()
            self.has_zeros = zeros is not None and bool(zeros.any())

    def data(self) -> Iterator[NDArray[Any]]:
        matrix, target = self.matrix, self.target
        for rows in spans_within(matrix, self._rows):
            if target.kind == "fp16":
                yield matrix.floats(rows).astype(np.float16)
                continue
            values: NDArray[Any]
            if target.exact:
                values, zeros = matrix.integers(rows), matrix.zeros(rows)
                stored = matrix.scales(rows)
                scales = stored.astype(np.float16)
                self.rounded_scales |= not np.array_equal(scales, stored)
            else:
                values, scales, zeros = self._round(rows)
            self._scales.append(scales)
            if self.has_zeros and zeros is not None:
                self._zeros.append(zeros)
            yield values

    def _round(self, rows: slice) -> tuple[NDArray[Any], NDArray[Any], NDArray[Any] | None]:
        values: NDArray[Any]
        floats, zeros = self.matrix.floats(rows), None
        if given := self.calibrated:
            values, zeros = given.integers(rows), given.zeros(rows)
            scales = given.scales(rows).astype(np.float16)
        elif self.target.kind == "int8":
            values, scales = round_int8(floats)
        else:
            values, scales, zeros = round_int4(floats, self.target.group)
        sample = slice(None, None, _ERROR_STRIDE)
        original = floats[sample].reshape(*scales[sample].shape, -1)
        restored = values[sample].reshape(original.shape).astype(np.float32)
        if zeros is not None:
            restored -= zeros[sample][..., None]
        restored *= scales[sample][..., None].astype(np.float32)
        self.squared_error += float(np.square(restored - original).sum())
        self.squared_size += float(np.square(original).sum())
        return values, scales, zeros

    def scales(self) -> list[NDArray[Any]]:
        held, self._scales = self._scales, []
        return held

    def zeros(self) -> list[NDArray[Any]]:
        held, self._zeros = self._zeros, []
        return held


def weight_error(conversions: Sequence[Conversion]) -> float:
    """The relative root-mean-square error of the matrices that were rounded to integers."""
    size = sum(c.squared_size for c in conversions)
    return round(math.sqrt(sum(c.squared_error for c in conversions) / size), 6) if size else 0.0


def _as_scale(step: Floats) -> NDArray[np.float16]:
    """Round up to float16, so that the grid still covers the range and is never zero."""
    step = np.maximum(step, _SMALLEST_SCALE)
    scale = step.astype(np.float16)
    bits = scale.view(np.uint16)
    bits += scale < step
    return scale


def round_int8(values: Floats) -> tuple[NDArray[np.int8], NDArray[np.float16]]:
    """Symmetric, with one scale per row."""
    scale = _as_scale(np.abs(values).max(axis=1, keepdims=True) / 127)
    return np.rint(values / scale.astype(np.float32)).astype(np.int8), scale


def round_int4(
    values: Floats, group: int
) -> tuple[NDArray[np.uint8], NDArray[np.float16], NDArray[np.uint8]]:
    """Values 0 to 15, with a scale and a whole zero point for each ``group`` columns."""
    # With the group as the first axis, numpy reduces and broadcasts over long runs.
    columns = np.ascontiguousarray(values.reshape(-1, group).T)
    low, high = columns.min(axis=0, initial=0), columns.max(axis=0, initial=0)
    scale = _as_scale((high - low) / 15)
    step = scale.astype(np.float32)
    zero = np.rint(-low / step)
    columns = np.rint(columns / step)
    columns += zero
    data = np.clip(columns, 0, 15, out=columns).astype(np.uint8).T.reshape(values.shape)
    return data, scale.reshape(len(values), -1), zero.astype(np.uint8).reshape(len(values), -1)
