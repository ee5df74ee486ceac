"""Fitting an adapter's tensors onto its base: the merged model's config and its tensors."""

import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from typing import Any

from torch import nn

from ckpt_run.format.records import some
from ckpt_run.merging.adapter import SETTINGS, Adapter
from ckpt_run.merging.arithmetic import Merged, Update, are_equal, is_zero
from ckpt_run.merging.mlx_format import require_same_layout
from ckpt_run.merging.trained_config import trained_config
from ckpt_run.model import facts
from ckpt_run.model.shards import with_setting
from ckpt_run.running.skeleton import Skeleton
from manifest_common import Checkpoint, ToolError
from manifest_common.model.headers import TensorInfo
from manifest_common.model.layout import CONFIG
from manifest_common.terminal import console

_TOKENS = "token_adapter.trainable_tokens_delta"
_TEXT_MODEL = r"^(model\.language_model|language_model\.model|model)\."
_WRONG_BASE = "is it the model that the adapter was trained on? --base names another"


@dataclass(frozen=True)
class Fit:
    """`tensors` are by the name to store them under. `untied` says that a head was parted from
    its table, because the adapter gives them different values."""

    config: dict[str, Any]
    tensors: dict[str, Merged]
    untied: bool
    generates: bool


def fit(adapter: Adapter, base: Checkpoint) -> Fit:
    config = trained_config(adapter, base)
    if adapter.is_mlx:
        require_same_layout(adapter, config)
    skeleton = Skeleton.of(replace(base, config=config))
    config = _resized(adapter, skeleton, config)
    new_class = config.get("architectures") != base.require_config().get("architectures")
    stored, tensors = {}, {}
    for key, info in _trained_layers(base, config, skeleton).items():
        if (name := skeleton.target(key)) and not skeleton.rearranges(key):
            stored[name] = info
        elif skeleton.rearranges(key) or not new_class:  # a new head takes the old one's place
            tensors[key] = Merged(info)
    if new_class and not tensors:
        _require_new_layers(adapter, skeleton, stored.keys(), base.source.name)
    merged = _parameters(adapter, skeleton, stored, base.source.name)
    groups = {tuple(names) for names in skeleton.ties.values() if names[0] in merged}
    untied = not all(are_equal(merged[g[0]], merged[name]) for g in groups for name in g[1:])
    if untied:
        if config.get("is_encoder_decoder"):
            raise ToolError(
                f"{adapter.source.name} changes only some of the tables that "
                f"{base.source.name} ties, which an encoder-decoder cannot store"
            )
        config = with_setting(config, ["tie_word_embeddings"], False)
        config["tie_word_embeddings"] = False
    for name, tensor in merged.items():
        if name in stored:
            tensors[name if new_class else stored[name].name] = tensor
        elif untied or not any(other in stored for other in skeleton.ties.get(name, ())):
            tensors[name] = tensor
    result = Skeleton.of(replace(base, config=config))
    shapes = {name: tensor.stored.shape for name, tensor in tensors.items()}
    source = f"{adapter.source.name} on {base.source.name}"
    result.require_complete(shapes, source, result.towers)
    return Fit(config, tensors, untied, result.model.can_generate())


def _trained_layers(
    base: Checkpoint, config: dict[str, Any], skeleton: Skeleton
) -> dict[str, TensorInfo]:
    """The base's tensors, less those of the last layers if the model was trained without them."""
    if facts.depth(config) == facts.depth(base.require_config()):
        return base.tensors
    whole = Skeleton.of(base)
    return {k: t for k, t in base.tensors.items() if skeleton.target(k) or not whole.target(k)}


def _resized(adapter: Adapter, skeleton: Skeleton, config: dict[str, Any]) -> dict[str, Any]:
    """The config with the vocabulary and the labels that the adapter's own tensors have."""
    model = skeleton.model
    saved = {_find(skeleton, key): info for key, info in adapter.tensors.saved.items()}
    weights = {module: saved.get(f"{path}.weight") for path, module in model.named_modules()}
    table = weights[model.get_input_embeddings()] or weights.get(model.get_output_embeddings())
    if table and table.shape:
        config = _with_vocabulary(config, table.shape[0])
    if not type(model).__name__.endswith(("ForSequenceClassification", "ForTokenClassification")):
        return config
    last = [module for module in model.modules() if isinstance(module, nn.Linear)][-1]
    count = head.shape[0] if (head := weights[last]) and head.shape else last.out_features
    own = adapter.source.read_json(CONFIG) or {}
    named = (c for c in (own, config) if len(c.get("id2label") or ()) == count)
    labels = next(named, {"id2label": {str(i): f"LABEL_{i}" for i in range(count)}})["id2label"]
    config = {key: value for key, value in config.items() if key != "num_labels"}
    return config | {"id2label": labels, "label2id": {v: int(k) for k, v in labels.items()}}


def _with_vocabulary(config: dict[str, Any], size: int) -> dict[str, Any]:
    config = dict(config)
    text = next((key for key in facts.TEXT_CONFIGS if isinstance(config.get(key), dict)), None)
    if text:
        config[text] = config[text] | {"vocab_size": size}
    if not text or "vocab_size" in config:
        config["vocab_size"] = size
    return config


def _find(skeleton: Skeleton, key: str) -> str | None:
    """The parameter that an adapter means."""
    if skeleton.rearranges(key):
        return None
    return next(filter(None, map(skeleton.target, _spellings(skeleton, key))), None)


def _spellings(skeleton: Skeleton, key: str) -> list[str]:
    """An adapter may have been trained on the text model alone, or with the towers around it."""
    body = next(path for path, module in skeleton.model.named_modules() if module is skeleton.body)
    return [key, f"{body}.{re.sub(_TEXT_MODEL, '', key)}"]


def _is_idle(skeleton: Skeleton, key: str) -> bool:
    """Whether a name is that of a tensor which the class does without, so peft skips it too."""
    if skeleton.rearranges(key) or _find(skeleton, key):
        return False
    return any(map(skeleton.ignores, _spellings(skeleton, key)))


def _is_idle_pooler(skeleton: Skeleton, name: str) -> bool:
    """transformers makes up a pooler for a base that has none, and embedders do not use it."""
    return skeleton.model.base_model is skeleton.model and name.startswith("pooler.")


def _require_new_layers(
    adapter: Adapter, skeleton: Skeleton, stored: Collection[str], base: str
) -> None:
    """peft saves a new head by its usual name, and not a new pooler or a head of another name."""
    held = {*stored, *(_find(skeleton, key) for key in adapter.tensors.saved)}
    lost = [
        name
        for name, _ in skeleton.model.named_parameters()
        if held.isdisjoint(skeleton.ties.get(name, [name]))
        and not (_is_idle_pooler(skeleton, name) or re.search(skeleton.towers, name))
    ]
    if lost:
        raise ToolError(
            f"neither {base} nor {adapter.source.name} holds {some(lost)}, so the values from "
            "training are lost; train again with that module in `modules_to_save`"
        )


def _parameters(
    adapter: Adapter, skeleton: Skeleton, stored: Mapping[str, TensorInfo], base: str
) -> dict[str, Merged]:
    """Every parameter that the base or the adapter has a value for, under each of its names."""
    tensors = adapter.tensors

    def find(key: str) -> str:
        if (name := _find(skeleton, key)) is None:
            raise ToolError(f"{base} has no {key}, which the adapter changes; {_WRONG_BASE}")
        return name

    def tied(name: str) -> list[str]:
        return skeleton.ties.get(name, [name])

    def by_parameter(saved: Mapping[str, TensorInfo]) -> dict[str, TensorInfo]:
        return {find(k): info for k, info in saved.items() if not _is_idle(skeleton, k)}

    values: dict[str, TensorInfo] = {}
    for found in (stored, by_parameter(tensors.whole)):
        for name, info in found.items():
            values |= dict.fromkeys(tied(name), info)
        values |= found  # a tied parameter that is stored too keeps its own
    values |= by_parameter(tensors.copies)
    merged = {name: Merged(info) for name, info in values.items()}

    def current(key: str) -> tuple[str, Merged]:
        if (name := find(key)) not in merged:
            raise ToolError(f"{base} stores {key} fused with other tensors, or not at all")
        return name, merged[name]

    def share(name: str, change: Merged) -> None:
        """A head that is tied to a table changes with it, unless it has a change of its own."""
        for other in tied(name):
            if other == name or not merged[other].changes:
                merged[other] = replace(change, stored=merged[other].stored)

    for module, parts in tensors.parts.items():
        if _is_idle(skeleton, f"{module}.weight"):
            continue
        if not _find(skeleton, f"{module}.weight") and _is_untrained(parts):
            continue  # of a part that the base lacks, such as a vision tower
        if _is_idle_pooler(skeleton, module + ".") and f"{module}.weight" not in merged:
            console.note(f"left out {module}: the base has none, so it began from random values")
            continue
        name, tensor = current(f"{module}.weight")
        layer = skeleton.model.get_submodule(name.rpartition(".")[0])
        if _TOKENS in parts:
            change = _with_rows(adapter, module, parts[_TOKENS], tensor)
        else:
            change = Merged(tensor.stored, _update(adapter, module, parts, layer, tensor.stored))
        # peft adds a table's LoRA to its lookups only, and mlx-lm to its use as a head too.
        if isinstance(layer, nn.Embedding) and (change.rows or adapter.is_mlx):
            share(name, change)
        else:
            merged[name] = change
        if change.update and "lora_B.bias" in parts:
            name, bias = current(f"{module}.bias")
            step = Update(None, parts["lora_B.bias"], change.update.scale)
            merged[name] = Merged(bias.stored, step)
    return merged


def _is_untrained(parts: Mapping[str, TensorInfo]) -> bool:
    """B starts at zero, and stays so in a layer that no gradient reaches."""
    return "lora_B" in parts and is_zero(parts["lora_B"])


def _with_rows(adapter: Adapter, module: str, rows: TensorInfo, table: Merged) -> Merged:
    ids, (count, *width) = adapter.token_ids(module), table.stored.shape
    if rows.shape != (len(ids), *width) or not all(0 <= index < count for index in ids):
        raise ToolError(
            f"{adapter.source.name}: `trainable_token_indices` and {rows.name} do not fit a table "
            f"of {list(table.stored.shape)}; {_WRONG_BASE}"
        )
    return Merged(table.stored, rows=rows, ids=tuple(ids))


def _update(
    adapter: Adapter, module: str, parts: Mapping[str, TensorInfo], layer: object, base: TensorInfo
) -> Update:
    name, kind = adapter.source.name, type(layer).__name__
    is_table = isinstance(layer, nn.Embedding)
    transposed = is_table or kind == "Conv1D"
    if not (transposed or isinstance(layer, nn.Linear)) or len(base.shape) != 2:
        raise ToolError(f"{name} adapts {module}, a {kind}; only linear layers and tables merge")
    outputs, inputs = base.shape[::-1] if transposed else base.shape
    rank, scale = adapter.rank_and_scale(module)
    a, b = "lora_A", "lora_B"
    if is_table and not adapter.is_mlx:
        a, b = "lora_embedding_A", "lora_embedding_B"
    shapes: dict[str, tuple[int, ...]] = {a: (rank, inputs), b: (outputs, rank)}
    if adapter.is_mlx:
        shapes = {a: (inputs, rank), b: (rank, outputs)}
    if adapter.settings.get("use_dora"):
        shapes["lora_magnitude_vector"] = (inputs if is_table and adapter.is_mlx else outputs,)
    if adapter.settings.get("lora_bias"):
        shapes["lora_B.bias"] = (outputs,)
    for part in sorted(shapes.keys() ^ parts.keys()):
        problem = "lacks" if part in shapes else "has"
        raise ToolError(f"{name} {problem} {module}.{part}, against its {SETTINGS}")
    for part, shape in shapes.items():
        if parts[part].shape != shape:
            raise ToolError(
                f"{name}: {module}.{part} has the shape {list(parts[part].shape)}, and the base "
                f"with rank {rank} needs {list(shape)}; {_WRONG_BASE}"
            )
    magnitude = parts.get("lora_magnitude_vector")
    return Update(parts[a], parts[b], scale, magnitude, transposed, is_table, adapter.is_mlx)
