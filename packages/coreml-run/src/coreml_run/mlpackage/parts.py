"""A language model in several packages, as ANEMLL's clients find and call them."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from coreml_run.errors import PackageError
from coreml_run.mlpackage.graph import Block, Feature, Function, Op, Value, ValueType

INTERFACE = "anemll"
META = "meta.yaml"
INFER, PREFILL = "infer", "prefill"
IDS, HIDDEN, OUTPUT = "input_ids", "hidden_states", "output_hidden_states"
POSITIONS, MASK, START = "position_ids", "causal_mask", "current_pos"
MAX_CHUNKS = 99  # their numbers have two digits
MAX_HEAD_PARTS = 1024
_MAX_META_BYTES = 2**16


@dataclass(frozen=True)
class Meta:
    """`model_info.parameters` of `meta.yaml`. A `lut_*` only selects a file's name."""

    model_prefix: str
    context_length: int
    batch_size: int
    num_chunks: int
    split_lm_head: int
    lut_embeddings: int | None = None
    lut_ffn: int | None = None
    lut_lmhead: int | None = None

    @property
    def stems(self) -> list[str]:
        """The names of the embeddings, each chunk and the head, without a suffix."""

        def stem(part: str, bits: int | None) -> str:
            palette = f"_lut{bits}" if bits else ""
            return f"{self.model_prefix}_{part}{palette}"

        layers, count = stem("FFN_PF", self.lut_ffn), self.num_chunks
        chunks = [f"{layers}_chunk_{n:02}of{count:02}" for n in range(1, count + 1)]
        return [stem("embeddings", self.lut_embeddings), *chunks, stem("lm_head", self.lut_lmhead)]

    @property
    def logits(self) -> list[str]:
        return [f"logits{number}" for number in range(1, self.split_lm_head + 1)]


def read_meta(path: Path) -> Meta:
    import yaml

    try:
        if path.stat().st_size > _MAX_META_BYTES:
            raise ValueError("it is over 64 KiB")
        given = {"model_prefix": "llama", "split_lm_head": 8}  # the clients' defaults
        given |= yaml.safe_load(path.read_bytes())["model_info"]["parameters"]
    except (LookupError, TypeError):
        raise PackageError(f"{path} has no model_info.parameters") from None
    except (yaml.YAMLError, ValueError, RecursionError, OSError) as error:
        raise PackageError(f"cannot read {path}: {' '.join(str(error).split())}") from error

    def count(key: str, most: int = 2**20) -> int:
        if type(value := given.get(key)) is not int or not 1 <= value <= most:
            raise PackageError(f"{path}: {key} must be a whole number from 1 to {most:,}")
        return value

    if not isinstance(prefix := given["model_prefix"], str):
        raise PackageError(f"{path}: model_prefix must be text")
    luts = ("lut_embeddings", "lut_ffn", "lut_lmhead")
    return Meta(
        prefix,
        count("context_length"),
        count("batch_size"),
        count("num_chunks", MAX_CHUNKS),
        count("split_lm_head", MAX_HEAD_PARTS),
        *(None if given.get(key) == "none" else count(key, 16) for key in luts),
    )


def chunk_inputs(tokens: int, hidden: int, context: int) -> dict[str, tuple[str, tuple[int, ...]]]:
    """The numpy type and the shape of each input of a chunk's function."""
    return {
        HIDDEN: ("float16", (1, tokens, hidden)),
        POSITIONS: ("int32", (tokens,)),
        MASK: ("float16", (1, 1, tokens, context)),
        START: ("int32", (1,)),
    }


def joined(meta: Meta, parts: Mapping[str, Mapping[str, Function]], vocab: int | None) -> Function:
    """The parts as one function from tokens to logits, if they keep the clients' contract.

    `parts` has each package's functions by name, and its default one under "".
    """
    first, *chunks, last = parts
    head, context, batch = parts[last][""], meta.context_length, meta.batch_size
    hidden = head.inputs[HIDDEN].shape[-1] if HIDDEN in head.inputs else 0
    _require(last, head, {HIDDEN: (1, 1, hidden)}, meta.logits)
    widths = {head.types[name].shape[-1] or 0 for name in head.outputs}
    if len(head.outputs) != meta.split_lm_head or len(widths) > 1:
        raise PackageError(f"{last} does not have the {meta.split_lm_head} equal parts of {META}")
    if context % batch:
        raise PackageError(f"{META}: batch_size {batch} does not divide context_length {context}")
    for name, tokens in ((PREFILL, batch), (INFER, 1)):
        _require(first, parts[first][""], {IDS: (1, tokens)}, [HIDDEN])
        shapes = {key: shape for key, (_, shape) in chunk_inputs(tokens, hidden, context).items()}
        for chunk in chunks:
            if (function := parts[chunk].get(name)) is None:
                raise PackageError(f"{chunk} has no function {name!r}, which the clients call")
            _require(chunk, function, shapes, [OUTPUT])
            if function.states != parts[chunks[0]][PREFILL].states:
                raise PackageError(f"{chunk} has another state than {chunks[0]}")

    opening, width = parts[chunks[0]][PREFILL], meta.split_lm_head * widths.pop()
    row = ValueType("tensor", "int32", (1, None))
    ranges = ((1, 1), (1, context))
    inputs = {name: Feature(name, "array", "int32", (1, 1), ranges) for name in (IDS, POSITIONS)}
    given = [Value(name, row) for name in inputs]
    given += [Value(name, opening.types[name]) for name in opening.states]
    logits = Value("logits", ValueType("tensor", "fp16", (1, None, min(vocab or width, width))))
    block = Block(tuple(given), (Op("parts", "parts", {}, (logits,)),), (logits.name,))
    outputs = {logits.name: Feature(logits.name, "array", "fp16")}
    return Function("main", opening.opset, inputs, outputs, opening.states, block)


def _require(
    part: str, function: Function, inputs: Mapping[str, tuple[int, ...]], outputs: Sequence[str]
) -> None:
    for name, shape in inputs.items():
        if name not in function.inputs or not function.inputs[name].accepts(shape):
            raise PackageError(f"{part} does not take {name} {list(shape)}, as {META} implies")
    for name, feature in function.inputs.items():
        if name not in inputs and not feature.optional:
            raise PackageError(f"{part} needs the input {name!r}, which the clients do not send")
    for name in outputs:
        if name not in function.outputs or not function.types[name].shape:
            raise PackageError(f"{part} does not give {name}, as {META} implies")
