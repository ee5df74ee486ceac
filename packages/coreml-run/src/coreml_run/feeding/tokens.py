"""Mapping token rows onto a package's inputs: encoders, and each language model interface."""

from __future__ import annotations

import json
import operator
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from ckpt_run.tokenizer.framing import Frame, Frames, cut_row, first_tokens
from coreml_run.errors import PackageError
from coreml_run.mlpackage import metadata
from coreml_run.mlpackage.graph import Array, Feature, Function
from coreml_run.mlpackage.package import Package, PackageLike, open_package
from manifest_common.artifacts.rows import Row
from manifest_common.errors import InputError

RowLike = Row | Mapping[str, Any] | Sequence[int] | Array

INTERFACES = ("encoder", "logits", "stateful", "swift-transformers", "anemll")
# An input's role, by its name in lower case without underscores.
_ROLES = {
    "inputids": "ids",
    "attentionmask": "attention",
    "causalmask": "causal",
    "tokentypeids": "types",
    "positionids": "positions",
}
_UNBOUNDED = 2**31 - 1


@dataclass(frozen=True)
class Call:
    """The inputs of one prediction."""

    inputs: dict[str, Array]
    real: Array
    """For each position of the call, whether it holds a token and not padding."""


@dataclass(frozen=True)
class TokenLayout:
    """How one function of a package takes tokens."""

    interface: str
    context: int
    """The most tokens in a sequence."""
    max_query: int
    """The most tokens in one call."""
    pad_id: int
    vocab_size: int | None
    fingerprint: str | None
    output: str
    features: Mapping[str, Feature]
    """The inputs by role: ids, attention, causal, types, positions."""
    scalar_outputs: frozenset[str]
    """The outputs that hold one number per token, and so have the shape of the ids."""
    pooled_outputs: frozenset[str] = frozenset()
    """The outputs that hold one vector, however many tokens a call has."""
    truncation_side: str = "right"
    frames: Frames | None = None

    @property
    def is_language_model(self) -> bool:
        return self.interface != "encoder"

    @property
    def is_stateful(self) -> bool:
        return self.interface in ("stateful", "swift-transformers", "anemll")

    def fit(self, row: RowLike) -> Row:
        """A row's real tokens, cut to the context. An encoder keeps its special tokens."""
        real = _as_row(row).unpadded()
        if not real.input_ids:
            raise InputError("the row has no tokens")
        if len(real.input_ids) <= self.context:
            return real
        if self.is_language_model:
            return first_tokens(real, self.context)
        return cut_row(real, self.context, self.frames, self.truncation_side)

    def calls(self, row: RowLike, steps: int = 0) -> list[Call]:
        """The predictions that evaluate a row, to be made in order on one fresh state.

        A stateful model takes the row in chunks, and its last `steps` tokens one at a time.
        """
        row = self.fit(row)
        ids = row.input_ids
        if not self.is_stateful:
            return [self.call(ids, types=row.token_type_ids)]
        prefill = max(len(ids) - steps, 1)
        singles = [self.call([ids[index]], index) for index in range(prefill, len(ids))]
        return [*self.chunks(ids[:prefill]), *singles]

    def chunks(self, ids: Sequence[int], start: int = 0) -> list[Call]:
        """The calls that append `ids` to a state that holds `start` tokens."""
        offsets = range(0, len(ids), self.max_query)
        return [self.call(ids[i : i + self.max_query], start + i) for i in offsets]

    def call(self, ids: Sequence[int], start: int = 0, types: Sequence[int] | None = None) -> Call:
        """One prediction over `ids`, padded on the right where the shape calls for it."""
        if min(ids) < 0 or max(ids) >= (self.vocab_size or _UNBOUNDED):
            raise InputError(
                f"token id {min(ids) if min(ids) < 0 else max(ids)} is outside the model's "
                "vocabulary; the tokens come from another tokenizer"
            )
        shape = self._shape(len(ids))
        length, end = shape[-1], start + len(ids)
        if self.is_stateful and length != len(ids):
            raise InputError(
                f"a stateful call cannot be padded, and {len(ids)} tokens do not fit "
                f"{self.features['ids'].describe_shape()}"
            )
        real = np.arange(length) < len(ids)
        rows: dict[str, Any] = {
            "ids": _padded(ids, length, self.pad_id),
            "attention": real,
            "types": _padded(types or (), length, 0),
            "positions": np.arange(start, start + length),
        }
        inputs: dict[str, Array] = {}
        for role, feature in self.features.items():
            if role == "causal":
                inputs[feature.name] = self._causal_mask(length, start + length)
            elif role == "attention" and self.is_stateful:
                inputs[feature.name] = np.ones((*shape[:-1], end), np.int32)
            else:
                # A package with a fixed batch gets the row in each place.
                inputs[feature.name] = np.broadcast_to(rows[role], shape).astype(np.int32)
        return Call(inputs, real)

    def trim(self, name: str, value: Array, call: Call) -> tuple[Array, bool]:
        """An output without its batch axis and its padding, and whether it runs over tokens."""
        ids = call.inputs[self.features["ids"].name].shape
        per_token = value.shape[: len(ids)] == ids and (
            value.ndim > len(ids) or name in self.scalar_outputs
        )
        batch = ids[:-1]
        if value.ndim > len(batch) and value.shape[: len(batch)] == batch:
            value = value[(0,) * len(batch)]
        return (value[: call.real.sum()] if per_token else value), per_token

    def _causal_mask(self, length: int, end: int) -> Array:
        if self.interface == "swift-transformers":
            # That library passes zeros, one wider than the tokens so far, even in prefill.
            return np.zeros((1, 1, 1, end + 1), np.float32)
        future = np.full((length, end), -np.inf, np.float32)
        return np.triu(future, end - length + 1)[None, None]

    def _shape(self, tokens: int) -> tuple[int, ...]:
        """The smallest declared shape that holds this many tokens."""
        feature = self.features["ids"]
        if feature.ranges and not feature.shapes:
            *batch, length = (max(low, 1) for low, _ in feature.ranges)
            return (*batch, max(length, tokens))
        fitting = [shape for shape in feature.shapes or [feature.shape] if shape[-1] >= tokens]
        if not fitting:
            raise InputError(f"{tokens:,} tokens do not fit {feature.describe_shape()}")
        return min(fitting, key=lambda shape: shape[::-1])


def _padded(values: Sequence[int], length: int, filler: int) -> list[int]:
    return list(values) + [filler] * (length - len(values))


def takes_tokens(package: PackageLike, function: str | None = None) -> bool:
    """Whether token rows can supply every input that the function requires."""
    inputs = open_package(package).function(function).inputs.values()
    return any(_role(f) == "ids" for f in inputs) and all(_role(f) or f.optional for f in inputs)


def token_layout(package: PackageLike, function: str | None = None) -> TokenLayout:
    """Read the layout from the package's metadata, and from its inputs where that is silent."""
    package = open_package(package)
    graph = package.function(function)
    if not takes_tokens(package, function):
        raise InputError(
            f"token rows do not fit {package.name}, which takes {', '.join(graph.inputs)}; "
            "give those inputs by name, in an .npz file"
        )
    features = {role: feature for feature in graph.inputs.values() if (role := _role(feature))}
    arrays = [name for name, feature in graph.outputs.items() if feature.kind == "array"]
    output = "logits" if "logits" in arrays else next(iter(arrays or graph.outputs))
    table_rows = _embedding_rows(graph, features["ids"].name)

    interface = package.metadata.get(metadata.INTERFACE)
    interface = interface or _infer_interface(graph, features, output, table_rows)
    if interface not in INTERFACES:
        raise PackageError(f"{package.name} declares the unknown interface {interface!r}")

    context = query = features["ids"].largest(-1) or _UNBOUNDED
    if graph.states and (mask := features.get("causal") or features.get("attention")):
        context = mask.largest(-1) or _UNBOUNDED
        if interface == "swift-transformers":
            context -= 1  # its mask is one wider than the tokens
    context = min(context, _number(package, metadata.CONTEXT) or context)
    if min(context, query) < 1:
        raise PackageError(f"{package.name} declares input shapes that hold no tokens")
    if (side := package.metadata.get(metadata.TRUNCATION_SIDE) or "right") not in ("left", "right"):
        raise PackageError(f"{package.name} declares the unknown truncation side {side!r}")
    vocab_size = _number(package, metadata.VOCAB_SIZE) or table_rows
    return TokenLayout(
        interface,
        context,
        max_query=min(query, context, _number(package, metadata.MAX_QUERY) or query),
        pad_id=_pad_id(package, vocab_size),
        vocab_size=vocab_size,
        fingerprint=package.metadata.get(metadata.TOKENIZER) or None,
        output=output,
        truncation_side=side,
        frames=_read_frames(package),
        pooled_outputs=frozenset(n for n in arrays if query > 1 and _has_one_row(graph, n)),
        features=features,
        scalar_outputs=frozenset(n for n in arrays if _follows_tokens(graph, features["ids"], n)),
    )


def _pad_id(package: Package, vocab_size: int | None) -> int:
    """Padding is masked, so any id does in place of one that the table lacks, such as -1."""
    pad = _number(package, metadata.PAD_ID)
    if not pad and package.bundle:
        pad = package.bundle.metadata.get("pad_token_id")
    limit = min(vocab_size or _UNBOUNDED, _UNBOUNDED)
    return int(pad) if isinstance(pad, int) and 0 <= pad < limit else 0


def _has_one_row(graph: Function, output: str) -> bool:
    shape = graph.types[output].shape
    return len(shape) < 2 or shape[-2] == 1


def _infer_interface(
    graph: Function, features: Mapping[str, Feature], output: str, table_rows: int | None
) -> str:
    if graph.states:
        mask = features.get("causal")
        one_row = mask is not None and len(mask.shape) == 4 and mask.largest(2) == 1
        return "swift-transformers" if one_row and features["ids"].largest(-1) != 1 else "stateful"
    shape = graph.types[output].shape
    scores_each_token = len(shape) == 3 and table_rows and (shape[-1] or 0) >= table_rows
    return "logits" if output == "logits" and scores_each_token else "encoder"


def _follows_tokens(graph: Function, ids: Feature, output: str) -> bool:
    """Whether an output shaped like the ids runs over tokens, and is not a pooled vector.

    The two look alike when the width equals the length, so the graph is walked back to the ids,
    or to a tensor that has a token axis and then an axis of another size.
    """
    shape = graph.types[ids.name].shape
    if len(graph.types[output].shape) != len(shape):
        return False
    wanted = {output}
    for op in reversed(graph.block.ops):
        if any(value.name in wanted for value in op.outputs):
            for name in op.reads():
                earlier = graph.types[name].shape
                if earlier[:-1] == shape and earlier[-1] != shape[-1]:
                    return True
                if earlier == shape:
                    wanted.add(name)
    return ids.name in wanted


def _embedding_rows(graph: Function, ids: str) -> int | None:
    """The length of the largest constant table that the ids index."""
    derived, rows = {ids}, []
    for op in graph.block.ops:
        if op.type == "gather" and op.input("indices") in derived:
            table = graph.producers.get(str(op.input("x")))
            if table and table.type.startswith("const") and table.outputs[0].type.shape:
                rows.append(table.outputs[0].type.shape[0] or 0)
        elif not derived.isdisjoint(op.reads()):
            derived.update(v.name for v in op.outputs if "int" in v.type.dtype)
    return max(rows, default=None)


def _role(feature: Feature) -> str | None:
    usable = feature.kind == "array" and feature.shape
    return _ROLES.get(feature.name.lower().replace("_", "")) if usable else None


def _number(package: Package, key: str) -> int | None:
    text = package.metadata.get(key, "")
    if text and not text.isdecimal():
        raise PackageError(f"{package.name}: the metadata {key} is {text!r}, not a whole number")
    return int(text) if text else None


def _as_row(row: RowLike) -> Row:
    def integers(values: Iterable[Any] | None) -> list[int] | None:
        return None if values is None else [int(value) for value in values]

    if isinstance(row, Row):
        return row
    fields: Mapping[str, Any] = row if isinstance(row, Mapping) else {"input_ids": row}
    ids = integers(fields.get("input_ids")) or []
    mask = integers(fields.get("attention_mask")) or [1] * len(ids)
    return Row(ids, mask, integers(fields.get("token_type_ids")))


def _read_frames(package: Package) -> Frames | None:
    if not (text := package.metadata.get(metadata.SPECIAL_TOKENS)):
        return None
    try:
        record = json.loads(text)
        single, pair = (
            tuple([operator.index(token) for token in ids] for ids in record[key])
            for key in ("single", "pair")
        )
        types = tuple(map(operator.index, record["types"]))
        if (len(single), len(pair), len(types)) == (2, 3, 2):
            return Frame(single, (), types[:1]), Frame(pair, (), types)
    except (LookupError, RecursionError, TypeError, ValueError):
        pass
    raise PackageError(f"{package.name}: the metadata {metadata.SPECIAL_TOKENS} is damaged")
