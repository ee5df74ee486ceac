"""`validate`: does the config describe the tensors, and is the model within its budget?

Opening the checkpoint has already checked each header, and the index against the shards.

This checks the layer count, gaps, per-layer lists, the head and its tying, a wrapper's prefix and
torchao's metadata. For a family of unknown layout, it sees a missing tensor only where the other
layers have one.
"""

import re
from collections.abc import Iterator
from dataclasses import dataclass

from ckpt_prune.layer_lists import format_layers
from ckpt_prune.options import require_ordered
from ckpt_prune.structure import config_fields as fields
from ckpt_prune.structure import quantized, shapes
from ckpt_prune.structure.anatomy import Anatomy, Part
from ckpt_prune.structure.schedules import attends
from ckpt_run.model.facts import size_of
from ckpt_run.model.foreign import layout_fault, prefix_fault
from ckpt_run.model.opening import open_headers
from manifest_common.disk.files import StrPath
from manifest_common.manifest import Check

_STACKS = {
    "bert": r"(bert\.){0,2}encoder\.layer",
    "gpt2": r"(transformer\.){0,2}h",
    "gpt_neox": r"(gpt_neox\.){0,2}layers",
}


@dataclass(frozen=True)
class Validation:
    """`problems` are faults of the checkpoint. `checks` hold the parameter interval."""

    valid: bool
    layers: int
    parameters: int
    problems: list[str]
    checks: list[Check]


def validate(
    model: StrPath,
    *,
    revision: str | None = None,
    min_params: int | None = None,
    max_params: int | None = None,
) -> Validation:
    """Check a checkpoint from its config and headers. Unreadable files raise `ToolError`."""
    require_ordered(min_params, max_params)
    checkpoint = open_headers(model, revision)
    checkpoint.require_config()
    anatomy = Anatomy(checkpoint)
    problems, parameters = find_problems(anatomy), anatomy.text_size().parameters
    checks = []
    if min_params is not None:
        checks.append(Check.at_least("min_params", parameters, min_params))
    if max_params is not None:
        checks.append(Check.at_most("max_params", parameters, max_params))
    valid = not problems and all(check.passed for check in checks)
    return Validation(valid, anatomy.depth, parameters, problems, checks)


def find_problems(anatomy: Anatomy) -> list[str]:
    """Return every way in which the config and the tensors disagree."""
    if fault := layout_fault(anatomy.checkpoint):
        return [fault]
    # With the layers miscounted, all else that is said about them would be noise.
    if problems := [*_layer_count(anatomy), *_layer_fields(anatomy)]:
        return problems
    if problems := list(_prefixes(anatomy)):
        return problems
    problems += _torchao_names(anatomy)
    if quantized.method(anatomy.checkpoint) in (None, *quantized.SUPPORTED):
        problems += _tables(anatomy)
        if anatomy.family in shapes.KNOWN_FAMILIES:
            problems += shapes.layer_problems(anatomy)
        else:
            problems += shapes.holes(anatomy)
    return problems


def _layer_count(anatomy: Anatomy) -> Iterator[str]:
    present = {placed.layer for placed in anatomy.tensors if placed.layer is not None}
    if gaps := set(range(anatomy.depth)) - present:
        yield f"there is a gap in {anatomy.prefix}: no tensors for {format_layers(gaps)}"
    if anatomy.checkpoint.config is not None:
        if not anatomy.config.get("model_type"):
            yield "config.json has no model_type"
        counted = anatomy.text_config.get("layers_block_type") or anatomy.config.get(
            "is_encoder_decoder"
        )
        if anatomy.stated_depth is None and not counted:
            yield "config.json does not state num_hidden_layers"
    if anatomy.stated_depth not in (None, anatomy.depth):
        yield (
            f"config.json says {anatomy.stated_depth} layers, "
            f"and {anatomy.prefix} has {len(present)}"
        )


def _layer_fields(anatomy: Anatomy) -> Iterator[str]:
    config, depth = anatomy.text_config, anatomy.depth
    for name in sorted(fields.PER_LAYER - {"block_types"}):
        values = config.get(name)
        count = len(values) if values and isinstance(values, list | str) else depth
        if count < depth or (count > depth and name not in fields.MAY_RUN_LONG):
            yield f"{name} has {count} entries for {depth} layers"
    groups = config.get("attention_types")
    if groups and (count := sum(len(pattern) * repeats for pattern, repeats in groups)) != depth:
        yield f"attention_types has {count} entries for {depth} layers"
    for name in (*fields.INDEX_LISTS, "per_layer_config"):
        if stale := [i for i in map(int, config.get(name) or ()) if not 0 <= i < depth]:
            yield f"{name} names layer {stale[0]}, and the last layer is {depth - 1}"
    if anatomy.family.startswith(("qwen3_5", "qwen3_next")) and not any(
        map(attends, anatomy.types)
    ):
        yield "layer_types has no full-attention layer, so the model cannot generate"


def _prefixes(anatomy: Anatomy) -> Iterator[str]:
    """transformers skips a tensor with a foreign prefix, and fills its place at random."""
    if anatomy.is_wrapped or not anatomy.is_stock or anatomy.family not in shapes.KNOWN_FAMILIES:
        return
    own = _STACKS.get(anatomy.family, r"(model\.){0,2}(language_model\.(model\.)?)?layers")
    if not re.fullmatch(own, anatomy.prefix):
        yield prefix_fault(anatomy.prefix)


def _tables(anatomy: Anatomy) -> Iterator[str]:
    table, head = anatomy.token_table, anatomy.output_table
    architecture = (anatomy.config.get("architectures") or [""])[0]
    beside = [p for p in anatomy.tensors if p.part in (Part.HEAD, Part.OTHER)]
    # Some families have their own name for it, such as RWKV's `head` and GIT's `output`.
    vocabulary = size_of(anatomy.text_config, "vocab_size")
    renamed = anatomy.family not in shapes.KNOWN_FAMILIES and any(
        shapes.fits(p.shape or (), (vocabulary, None)) for p in beside
    )
    if anatomy.is_generative and head is None and not (anatomy.is_tied or renamed):
        yield "the head is not tied to the embeddings (tie_word_embeddings), and lm_head is missing"
    trained = any(p is not head and "pooler." not in p.name for p in beside)
    if architecture.endswith(("Classification", "QuestionAnswering")) and not trained:
        yield f"the head of {architecture} is missing"
    if anatomy.is_tied and table and head and table.shape != head.shape:
        yield f"tie_word_embeddings is true, but {head.name} and {table.name} differ in shape"
    if anatomy.family not in shapes.KNOWN_FAMILIES:
        return
    if table is None and not (head and anatomy.is_tied):
        yield "the token embeddings are missing"
    config = anatomy.text_config
    expected = size_of(config, "vocab_size"), size_of(config, "hidden_size", "n_embd")
    for placed in (table, head):
        if placed and placed.shape is not None and not shapes.fits(placed.shape, expected):
            yield shapes.mismatch(placed.name, placed.shape, expected)


def _torchao_names(anatomy: Anatomy) -> Iterator[str]:
    listed = quantized.listed_names(anatomy.checkpoint)
    if listed is None:
        return
    metadata = anatomy.checkpoint.metadata
    described = set(listed) & set(metadata)
    # torchao cannot list a name without a dot.
    stored = {placed.name for placed in anatomy.tensors if "." in placed.name}
    for name in sorted(stored - described):
        yield f"the torchao metadata does not describe {name}"
    for name in sorted(set(listed) - stored):
        if name.startswith(f"{anatomy.prefix}.") and not quantized.is_link(metadata, name):
            yield f"the torchao metadata lists {name}, which is not stored"
