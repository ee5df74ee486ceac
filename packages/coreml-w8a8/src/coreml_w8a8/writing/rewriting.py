"""Carry out a plan by editing the saved program itself.

No conversion pass runs, so every op, name, shape, state and description that the plan does not
mention stays exactly as it was.
"""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from coreml_run.mlpackage.dtypes import DTYPES
from coreml_run.mlpackage.graph import Op
from coreml_run.mlpackage.package import Package
from coreml_run.mlpackage.saving import WEIGHT_REFERENCE, WeightFile, save_spec
from coreml_w8a8.planning.dataflow import Dataflow, key
from coreml_w8a8.planning.folding import Fold
from coreml_w8a8.planning.grids import LARGEST, Packed, pack, to_tensor
from coreml_w8a8.planning.placement import Site
from coreml_w8a8.planning.rotation import rotate, rotation_matrix
from coreml_w8a8.planning.weights import Weight
from coreml_w8a8.search.rounding import Moments, is_small, pack_compensated
from coreml_w8a8.search.smoothing import Choice
from coreml_w8a8.writing import messages
from coreml_w8a8.writing.messages import Message
from manifest_common import ToolError


@dataclass(frozen=True)
class Edits:
    """What to change in one function."""

    flow: Dataflow
    weights: Mapping[str, Weight]
    choices: Sequence[Choice] = ()
    means: Mapping[Op, tuple[Tensor, Tensor]] = field(default_factory=dict)
    """For each layer whose bias is corrected, its mean input before and after quantization."""
    smoothed: Sequence[Choice] = ()
    """Sites that stay float16, but whose factors are applied all the same."""
    moments: Mapping[Op, Moments] = field(default_factory=dict)
    """The unscaled input of each layer whose weights may be rounded with compensation."""


def write_package(
    source: Package, edits: Sequence[Edits], metadata: Mapping[str, str], path: Path
) -> None:
    spec = type(source.spec)()
    spec.CopyFrom(source.spec)
    spec.description.metadata.userDefined.update(metadata)
    storage = _Storage(source)
    for edit in edits:
        function = spec.mlProgram.functions[edit.flow.function.name]
        for opset in set(function.block_specializations) - {function.opset}:
            del function.block_specializations[opset]  # They would point into the old weights.
        _Rewriter(edit, function, storage).run()
    save_spec(spec, path, storage.file)


class _Storage:
    """The new weight file. What the source stored once is stored once."""

    def __init__(self, source: Package) -> None:
        self.file = WeightFile()
        self.shared: dict[object, dict[str, Message]] = {}
        self._source = source
        self._moved: dict[tuple[str, int], int] = {}

    def carry(self, op: Message) -> None:
        """Move the stored values of one of the source's ops into the new file."""
        values = [op.attributes[name] for name in sorted(op.attributes)]
        values += [binding.value for binding in messages.bindings(op)]
        for value in values:
            if value.HasField("blobFileValue"):
                blob = value.blobFileValue
                old = (blob.fileName, blob.offset)
                if old not in self._moved:
                    dtype = messages.dtype_of(value)
                    self._moved[old] = self.file.add(self._source.read_value(value), dtype)
                blob.fileName, blob.offset = WEIGHT_REFERENCE, self._moved[old]
        for block in op.blocks:
            for nested in block.operations:
                self.carry(nested)


class _Rewriter:
    def __init__(self, edits: Edits, function: Message, storage: _Storage) -> None:
        self.edits, self.flow, self.storage = edits, edits.flow, storage
        self.block = function.block_specializations[function.opset]
        self.types = {value.name: value.type for value in function.inputs}
        self.types |= {v.name: v.type for op in self.block.operations for v in op.outputs}
        self.taken = set(self.flow.function.types)
        self.emitted: list[Message] = []
        self.quantized: dict[str, tuple[str, dict[str, str]]] = {}
        self.corrections: dict[Op, Tensor] = {}

        self.reads: dict[Op, list[Choice]] = defaultdict(list)
        self.inputs: dict[Op, Choice] = {}
        self.folds: dict[Op, dict[str, Tensor]] = defaultdict(dict)
        for choice in edits.choices:
            for op in choice.site.readers:
                self.reads[op].append(choice)
        for choice in (*edits.choices, *edits.smoothed):
            self.inputs |= dict.fromkeys(choice.site.layers, choice)
            for fold in choice.fold:
                self.folds[fold.op][fold.parameter] = _spread(choice, fold)
        self.outputs = {op: pair for c in edits.choices for op, pair in c.outputs.items()}
        self.restoring = {op: self.even_out(op, c) for op, c in self.outputs.items() if c.fold}
        self.renamed: dict[str, str] = {}
        self.smoothed: dict[Site, str] = {}
        self.matrices: dict[torch.Size, str] = {}

    def even_out(self, layer: Op, pair: Choice) -> Tensor:
        """Fold the pair's factors into its layer; return those of the `mul` after the pair.

        That `mul` takes over any factors that a later site has folded into the layer.
        """
        assert pair.factors is not None
        wanted = self.folds[layer].get("weight", torch.ones(1)).flatten()
        restoring = (wanted / pair.factors).half().float()
        exact = replace(pair, factors=wanted / restoring)
        self.folds[layer] = {fold.parameter: _spread(exact, fold) for fold in pair.fold}
        return restoring

    def run(self) -> None:
        originals = []
        for op, message in zip(self.flow.ops, self.block.operations, strict=True):
            if op.type == "const" and key(op) in self.edits.weights:
                self.emitted.append(self.constexpr(self.edits.weights[key(op)]))
                continue
            self.rescale(op, message)
            own = {c.site.tensor: self.dequantize(c) for c in self.reads.get(op, ())}
            kept = self.inputs.get(op)
            # An input that stays float16 still needs the factors that its weights undo.
            if kept and kept.site.tensor not in own and not kept.fold:
                own[kept.site.tensor] = self.smooth(kept)
            for binding in messages.bindings(message):
                if name := own.get(binding.name) or self.renamed.get(binding.name):
                    binding.name = name
            self.emitted.append(message)
            originals.append(message)
            if pair := self.outputs.get(op):
                name = self.dequantize(pair)
                if op in self.restoring:
                    name = self.scale(name, pair.site, self.restoring[op], "restored")
                self.renamed[key(op)] = name

        result = type(self.block)(operations=self.emitted)
        used = {b.name for op in messages.walk(result) for b in messages.bindings(op)}
        used |= {name for op in messages.walk(result) for b in op.blocks for name in b.outputs}
        used |= set(self.block.outputs)

        def is_live(op: Message) -> bool:
            return op.type != "const" or op.outputs[0].name in used

        for message in filter(is_live, originals):
            self.storage.carry(message)
        result = type(self.block)(operations=list(filter(is_live, self.emitted)))
        del self.block.operations[:]
        self.block.operations.extend(result.operations)

    def fresh(self, name: str) -> str:
        name = re.sub(r"\W", "_", name, flags=re.ASCII)
        unique, number = name, 0
        while unique in self.taken:
            number += 1
            unique = f"{name}_{number}"
        self.taken.add(unique)
        return unique

    def emit(self, op_type: str, name: str, value_type: Message, **inputs: str) -> str:
        name = self.fresh(name)
        self.emitted.append(messages.operation(op_type, name, value_type, **inputs))
        return name

    def constant(self, name: str, data: Any) -> str:
        name = self.fresh(name)
        self.emitted.append(messages.constant(name, messages.literal(data, self.storage.file)))
        return name

    def float_type(self, name: str) -> str:
        return DTYPES[self.flow.function.types[name].dtype].numpy

    def scale(self, source: str, site: Site, factors: Tensor, suffix: str) -> str:
        name = site.tensor
        trailing_axes = len(self.flow.shape(name)) - 1 - site.axis
        shape = (-1,) + (1,) * trailing_axes
        array = factors.numpy().reshape(shape).astype(self.float_type(name))
        y = self.constant(f"{name}_factors", array)
        return self.emit("mul", f"{name}_{suffix}", self.types[name], x=source, y=y)

    def smooth(self, choice: Choice) -> str:
        """The site's tensor with its factors, by one `mul` unless they are folded in."""
        site = choice.site
        if choice.factors is None or choice.fold:
            return site.tensor
        if site not in self.smoothed:
            self.smoothed[site] = self.scale(site.tensor, site, choice.factors, "smoothed")
        return self.smoothed[site]

    def rotation(self, name: str, matrix: Tensor) -> str:
        if matrix.shape not in self.matrices:
            array = matrix.numpy().astype(self.float_type(name))
            self.matrices[matrix.shape] = self.constant(f"rotation_{matrix.shape[1]}", array)
        return self.matrices[matrix.shape]

    def rotate_channels(self, source: str, name: str, width: int) -> str:
        """One grouped float16 `conv`, the form that is reported to run on the Neural Engine."""
        groups = (self.flow.shape(name)[1] or 0) // width
        weight = self.rotation(name, rotation_matrix(width).repeat(groups, 1)[:, :, None, None])
        sizes = {"strides": [1, 1], "dilations": [1, 1], "pad": [0] * 4, "groups": groups}
        settings = {
            parameter: self.constant(f"{name}_rotation_{parameter}", np.asarray(value, np.int32))
            for parameter, value in sizes.items()
        }
        settings["pad_type"] = self.constant(f"{name}_rotation_pad_type", "valid")
        declared = self.types[name]
        return self.emit("conv", f"{name}_rotation", declared, x=source, weight=weight, **settings)

    def rotate_rows(self, source: str, name: str, width: int) -> str:
        """A float16 `linear`, which the int8 share counts like any other."""
        weight = self.rotation(name, rotation_matrix(width))

        def reshape(x: str, suffix: str, value_type: Message, sizes: Sequence[int | None]) -> str:
            array = np.asarray([size or -1 for size in sizes], np.int32)
            shape = self.constant(f"{name}_{suffix}_shape", array)
            return self.emit("reshape", f"{name}_{suffix}", value_type, x=x, shape=shape)

        # `linear` takes at most three axes, and only the last one matters here.
        declared = self.flow.function.types[name]
        count = (declared.shape[-1] or 0) // width
        rows = declared.size // width // count
        shape = (None, rows * count, width) if None in declared.shape else (rows, count, width)
        blocks = messages.tensor_type(declared.dtype, shape)
        x = reshape(source, "blocks", blocks, shape)
        bias = self.constant(f"{name}_rotation_bias", np.zeros(width, self.float_type(name)))
        x = self.emit("linear", f"{name}_rotation", blocks, x=x, weight=weight, bias=bias)
        return reshape(x, "rotated", self.types[name], declared.shape)

    def quantize(self, choice: Choice) -> tuple[str, dict[str, str]]:
        """Emit the site's one `quantize`; return its name and the constants of its grid."""
        site, grid = choice.site, choice.grid
        name, declared, dtype = site.tensor, self.types[site.tensor], self.float_type(site.tensor)
        source = self.smooth(choice)
        if choice.rotation:
            turn = self.rotate_channels if site.layers[0].type == "conv" else self.rotate_rows
            source = turn(source, name, choice.rotation)
        settings = {"scale": self.constant(f"{name}_scale", np.asarray(grid.scale, dtype))}
        if grid.dtype == "uint8":
            settings["zero_point"] = self.constant(f"{name}_zero_point", np.uint8(grid.zero_point))
        quantized = self.emit(
            "quantize",
            f"{name}_quantized",
            messages.retyped(declared, grid.dtype),
            input=source,
            output_dtype=self.constant(f"{name}_output_dtype", grid.dtype),
            **settings,
        )
        return quantized, settings

    def dequantize(self, choice: Choice) -> str:
        """Each reader gets its own, which Core ML can then fuse into it."""
        name = choice.site.tensor
        if name not in self.quantized:
            self.quantized[name] = self.quantize(choice)
        quantized, settings = self.quantized[name]
        return self.emit(
            "dequantize", f"{name}_dequantized", self.types[name], input=quantized, **settings
        )

    def rescale(self, op: Op, message: Message) -> None:
        """Give `op` new constants for those that smoothing or bias correction changes."""
        changed: dict[str, Tensor] = {}
        for parameter, factors in self.folds.get(op, {}).items():
            if parameter != "weight" and (old := self.flow.constant(op, parameter)):
                changed[parameter] = to_tensor(old.array()) * factors
        if op in self.corrections:
            old = self.flow.constant(op, "bias")
            bias = changed.get("bias", to_tensor(old.array()) if old else 0)
            changed["bias"] = bias + self.corrections[op]
        for parameter, values in changed.items():
            old = self.flow.constant(op, parameter)
            dtype = (
                old.type.dtype if old else self.flow.function.type_of(op.inputs["weight"][0]).dtype
            )
            if dtype == "fp16":
                _require_range(f"{op.name} {parameter}", values[values.isfinite()])
            array = (values.half() if dtype == "fp16" else values).numpy()
            messages.bind(message, parameter, self.constant(f"{key(op)}_{parameter}", array))

    def constexpr(self, weight: Weight) -> Message:
        identity = (
            weight.constant.blob,
            weight.constant.type,
            weight.axis,
            self.flow.function.opset,
        )
        shareable = weight.constant.blob is not None and not weight.private
        parts = self.storage.shared.get(identity) if shareable else None
        if parts is None:
            parts = messages.weight_parts(
                self.pack(weight),
                self.float_type(weight.name),
                self.flow.function.opset,
                self.storage.file,
            )
            if shareable:
                self.storage.shared[identity] = parts
        return messages.constexpr(weight.name, self.types[weight.name], parts)

    def pack(self, weight: Weight) -> Packed:
        values = to_tensor(weight.constant.array())
        if not (values.amax().isfinite() and values.amin().isfinite()):
            raise ToolError(
                f"the weight {weight.name!r} holds NaN or infinity; fix it or --skip it"
            )
        op = self.flow.readers[weight.name][0]
        choice = self.inputs.get(op) if weight.private or weight.repeated else None
        groups = int(self.flow.setting(op, "groups", 1))
        moments = self.edits.moments.get(op) if weight.private else None
        if choice and choice.factors is not None:
            _grouped(values, groups).div_(choice.factors.view(groups, 1, -1, 1))
            moments = moments.scaled(choice.factors) if moments else None
        if choice and choice.rotation:
            values = rotate(values, choice.rotation)
        if "weight" in self.folds.get(op, {}):
            values *= self.folds[op]["weight"]
        _require_range(weight.name, values)

        corrected = [
            (layer, _response(self.flow, layer, values, self.edits.means[layer][0]))
            for layer in self.flow.readers[weight.name]
            if layer in self.edits.means
            and (layer.input("bias") is None or self.flow.constant(layer, "bias") is not None)
        ]
        if moments and is_small(values.shape, len(moments.mean)):
            packed = pack_compensated(values, moments)
        else:
            packed = pack(values, weight.axis)
        for layer, exact in corrected:
            rounded = _response(
                self.flow, layer, to_tensor(packed.data), self.edits.means[layer][1]
            )
            self.corrections[layer] = exact - rounded * to_tensor(packed.scale).flatten()
        return packed


def _require_range(name: str, values: Tensor) -> None:
    if values.numel() and (largest := max(float(values.max()), -float(values.min()))) > LARGEST:
        raise ToolError(
            f"the weight {name!r} reaches {largest:,.0f}, which overflows float16 (65,504); "
            "--skip its op"
        )


def _spread(choice: Choice, fold: Fold) -> Tensor:
    """The factors, shaped to broadcast over the constant that absorbs them."""
    assert choice.factors is not None
    padded = torch.nn.functional.pad(choice.factors, (fold.before, fold.after), value=1.0)
    return padded.view(-1, *[1] * fold.trailing)


def _grouped(weight: Tensor, groups: int) -> Tensor:
    """A linear or conv weight as [groups, outputs, inputs, taps]."""
    return weight.view(groups, len(weight) // groups, weight.shape[1], -1)


def _response(flow: Dataflow, layer: Op, weight: Tensor, x: Tensor) -> Tensor:
    """Each output channel's value where the input is `x` at every position."""
    groups = int(flow.setting(layer, "groups", 1))
    return (_grouped(weight, groups).sum(3) @ x.view(groups, -1, 1)).flatten()
