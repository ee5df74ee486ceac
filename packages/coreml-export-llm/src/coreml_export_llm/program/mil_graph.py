"""The graph as MIL. Matrices enter as shapes alone, and are read when the package is written."""

from __future__ import annotations

from collections import Counter
from collections.abc import Hashable
from typing import Any

import numpy as np
from coremltools.converters.mil import Builder as mb
from coremltools.converters.mil.mil import types
from numpy.typing import NDArray

from coreml_export_llm.network.graph import Graph
from coreml_export_llm.network.ops import Value
from coreml_export_llm.program.compression import Calibrated, Conversion, Policy
from coreml_export_llm.source.tensors import (
    FP16_MAX,
    Kernel,
    ModuleWeight,
    Tier,
    Tiered,
    spans_within,
)
from coreml_run.mlpackage.saving import Chunks, WeightFile
from manifest_common import ToolError

_PLACEHOLDERS = {
    "fp16": np.float16,
    "int4": types.np_int4_dtype,
    "int8": np.int8,
    "uint3": types.np_uint3_dtype,
    "uint4": types.np_uint4_dtype,
    "uint6": types.np_uint6_dtype,
}
# A layer's own parameters are never shared, so that a later tool can change one layer's.
_PARAMETERS = ("gamma", "beta", "bias", "weight")


class MilGraph(Graph):
    """Use inside an open MIL function. ``placed`` maps constants to offsets in ``weights``.

    ``scope`` starts the names of ops outside the layers, to keep them apart from a caller's own.
    """

    def __init__(self, opset: int, policy: Policy, calibrated: Calibrated, scope: str) -> None:
        super().__init__()
        self.opset = opset
        self.weights = WeightFile()
        self.placed: dict[str, int] = {}
        self._conversions: dict[str, Conversion] = {}
        self._policy, self._calibrated, self._scope = policy, calibrated, scope
        self._shared: dict[Hashable, Value] = {}
        self._counts: Counter[str] = Counter()

    @property
    def conversions(self) -> list[Conversion]:
        return list(self._conversions.values())

    def begin_function(self) -> None:
        """A further function has its own constants. Those of weights name the same blobs."""
        self._shared.clear()

    def rows(self, x: Value) -> Value:
        """A value in the layout that the network sees, as a function's output must be."""
        return x

    def constant(self, values: NDArray[Any], name: str) -> Value:
        return self._bind(values, self._name(name, numbered=False), private=True)

    def keeps(self, weight: Tiered) -> bool:
        return self._policy.format(weight).exact

    def op(self, kind: str, /, name: str | None = None, **inputs: Any) -> Value:
        name = self._name(name or kind, numbered=name is None)
        bound = {
            key: self._bind(value, f"{name}_{key}", key in _PARAMETERS)
            for key, value in inputs.items()
            if value is not None
        }
        if kind == "linear" and "bias" not in bound:  # or each would get zeros of its own
            bound["bias"] = self._bind(np.zeros(bound["weight"].shape[0]), f"{name}_bias", False)
        return getattr(mb, kind)(name=name, **bound)

    def _name(self, stem: str, numbered: bool) -> str:
        name = ((self.prefix or self._scope) + stem).replace(".", "_")
        self._counts[name] += 1
        return f"{name}_{self._counts[name]}" if numbered else name

    def _bind(self, value: Any, name: str, private: bool) -> Value:
        if hasattr(value, "sym_type"):
            return value
        if isinstance(value, tuple):
            return [self._bind(item, f"{name}_{i}", private) for i, item in enumerate(value)]
        key: Hashable = value
        if not isinstance(value, ModuleWeight | Tier | Kernel | str):
            value = self._narrow(np.asarray(value), name)
            key = name if private else (value.dtype.char, value.shape, value.tobytes())
        if key not in self._shared:
            stored = isinstance(value, ModuleWeight | Tier | Kernel)
            self._shared[key] = self._weight(value) if stored else mb.const(val=value, name=name)
        return self._shared[key]

    @staticmethod
    def _narrow(array: Any, name: str) -> Any:
        if array.dtype.kind == "f":
            if not (array.min() >= -FP16_MAX and array.max() <= FP16_MAX):
                raise ToolError(f"the constant {name} does not fit float16")
            array = array.astype(np.float16)
        elif array.dtype.kind == "i":
            array = array.astype(np.int32)
        return array if array.ndim else array[()]

    def _weight(self, weight: ModuleWeight | Tier | Kernel) -> Value:
        ones: tuple[int, ...] = ()
        if isinstance(weight, Kernel):
            rows, ones, weight = range(weight.start, weight.stop), (1, 1), weight.weight
        else:
            rows = range(weight.shape[0])
        start = f"_from{rows.start}" if rows.start else ""
        if isinstance(weight, Tier):
            return self._tier(weight.owner.stem + weight.suffix + start, weight, rows, ones)
        return self._matrix(weight.stem + start, weight, rows, ones)

    def _tier(self, name: str, tier: Tier, rows: range, ones: tuple[int, ...]) -> Value:
        owner, width = tier.owner, tier.shape[1]
        self._conversions.setdefault(owner.name, Conversion(owner, self._policy.format(owner)))

        def part(kind: str, which: slice) -> Chunks:
            return lambda: [owner.part(kind, tier.number, which).astype(np.float16)]

        data = self._deferred(
            f"{name}_data",
            f"uint{tier.bits}" if tier.grid == "palette" else tier.grid,
            (len(rows), width, *ones),
            lambda: (owner.values.indices(tier.number, span) for span in spans_within(tier, rows)),
        )
        if tier.grid != "palette":
            scales = part("scale", slice(rows.start, rows.stop))
            return self._integers(name, data, width // tier.block, scales)
        first, last = rows.start // tier.group, (rows.stop - 1) // tier.group
        shape = (last - first + 1, 1, *ones, 2**tier.bits, 1)
        palettes = part("palette", slice(first, last + 1))
        lut = self._deferred(f"{name}_palette", "fp16", shape, palettes)
        return mb.constexpr_lut_to_dense(indices=data, lut=lut, name=name)

    def _matrix(self, name: str, matrix: ModuleWeight, rows: range, ones: tuple[int, ...]) -> Value:
        target = self._policy.format(matrix)
        conversion = Conversion(matrix, target, rows, self._calibrated.get(matrix.name))
        source = self._conversions.setdefault(name, conversion)
        shape = (len(rows), matrix.shape[1], *ones)
        if target.kind == "fp16":
            return self._deferred(name, "fp16", shape, source.data)
        dtype = "int8" if target.kind == "int8" else "uint4"
        data = self._deferred(f"{name}_data", dtype, shape, source.data)
        zeros = source.zeros if source.has_zeros else None
        return self._integers(name, data, shape[1] // target.group, source.scales, zeros)

    def _integers(
        self, name: str, data: Value, blocks: int, scales: Chunks, zeros: Chunks | None = None
    ) -> Value:
        """``data`` as float16, with so many scales in each row."""
        blockwise = self.opset >= 18  # the op that coremltools itself picks for each target
        rows, _, *ones = data.shape
        shape = (rows, blocks, *ones) if blockwise else (rows,)
        scale = self._deferred(f"{name}_scale", "fp16", shape, scales)
        dtype = types.builtin_to_string(data.dtype)
        zero = self._deferred(f"{name}_zero", dtype, shape, zeros) if zeros else None
        if blockwise:
            return mb.constexpr_blockwise_shift_scale(
                data=data, scale=scale, offset=zero, name=name
            )
        return mb.constexpr_affine_dequantize(
            quantized_data=data,
            scale=scale,
            zero_point=np.int8(0) if zero is None else zero,
            axis=0,
            name=name,
        )

    def _deferred(self, name: str, dtype: str, shape: tuple[int, ...], chunks: Chunks) -> Value:
        stand_in = np.broadcast_to(np.zeros((), _PLACEHOLDERS[dtype]), shape)  # takes no memory
        if name not in self.placed:
            self.placed[name] = self.weights.defer(dtype, stand_in.size, chunks)
        return mb.const(val=stand_in, name=name)
