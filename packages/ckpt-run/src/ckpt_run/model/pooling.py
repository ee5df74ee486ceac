"""Read how a sentence-transformers model turns token vectors into one embedding.

Every module and every key of its config is passed on or refused. `text_settings` reads the keys
that act on the text, and `scores` a cross-encoder's activation.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath
from typing import Any

from ckpt_run.model import facts
from ckpt_run.model.text_settings import (
    MESSAGE_FORMATS,
    MODEL_CONFIG,
    TEXT_KEYS,
    refuse_setting,
    transformer_config,
)
from manifest_common.disk.files import member
from manifest_common.errors import ToolError
from manifest_common.model.headers import read_header
from manifest_common.model.layout import CONFIG, MODULES, WEIGHTS
from manifest_common.model.source import ModelSource

# An older config's switch -> the mode, in the order in which the library concatenates them.
_SWITCHES = {
    "pooling_mode_cls_token": "cls",
    "pooling_mode_max_tokens": "max",
    "pooling_mode_mean_tokens": "mean",
    "pooling_mode_mean_sqrt_len_tokens": "mean_sqrt_len_tokens",
    "pooling_mode_weightedmean_tokens": "weightedmean",
    "pooling_mode_lasttoken": "lasttoken",
}
_ACTIVATIONS = ("Identity", "Tanh", "ReLU", "GELU", "SiLU", "Sigmoid")

Rule = Callable[[Any], bool]


def _anything(_: object) -> bool:
    return True


def _size(value: object) -> bool:
    return type(value) is int and value > 0


def _one_of(*allowed: object) -> Rule:
    return lambda value: value in allowed


def _torch_class(*names: str) -> Rule:
    return lambda value: str(value).startswith("torch.nn.") and str(value).split(".")[-1] in names


def _no_arguments(value: object) -> bool:
    return not value or (isinstance(value, dict) and value.keys() == {"trust_remote_code"})


def _are_modes(value: object) -> bool:
    modes = value if isinstance(value, list) and value else [value]
    return all(mode in _SWITCHES.values() for mode in modes)


def _reads(output: str) -> Rule:
    text = {"method": "forward", "method_output_name": output}
    messages = (text | {"format": name} for name in MESSAGE_FORMATS)
    return _one_of({"text": text}, *({"text": text, "message": each} for each in messages))


_FLAG = _one_of(True, False)
_ON_THE_EMBEDDING = {
    "module_input_name": _one_of("sentence_embedding"),
    "module_output_name": _one_of(None, "sentence_embedding"),
}
# The modules that may follow the Transformer, with the values that each key may have.
_MODULES: dict[str, dict[str, Rule]] = {
    "Pooling": {
        **dict.fromkeys(("embedding_dimension", "word_embedding_dimension"), _size),
        **dict.fromkeys(_SWITCHES, _FLAG),
        "pooling_mode": _are_modes,
        "include_prompt": _one_of(True),  # a row does not say where its prompt ends
    },
    "Dense": {
        **dict.fromkeys(("in_features", "out_features"), _size),
        **dict.fromkeys(("bias", "use_residual"), _FLAG),
        "activation_function": _torch_class(*_ACTIVATIONS),
        **_ON_THE_EMBEDDING,
    },
    "LayerNorm": {"dimension": _size},
    "Normalize": _ON_THE_EMBEDDING,
    "Dropout": {"dropout": _anything},
}
_ARGUMENTS = ("model_args", "model_kwargs", "config_args", "config_kwargs")
_TRANSFORMER: dict[str, Rule] = {
    **dict.fromkeys((*TEXT_KEYS, "unpad_inputs"), _anything),
    **dict.fromkeys(_ARGUMENTS, _no_arguments),
    **dict.fromkeys(("query_length", "document_length", "query_expansion"), _one_of(None)),
}
_MODEL: dict[str, Rule] = {
    **dict.fromkeys(("__version__", "requirements", "prompts", "default_prompt_name"), _anything),
    "similarity_fn_name": _one_of(None, "cosine", "dot", "dot_product", "euclidean", "manhattan"),
}
# By the library's `model_type`: the keys of the Transformer's config, and of the model's.
_KINDS: dict[str, tuple[dict[str, Rule], dict[str, Rule]]] = {
    "SentenceTransformer": (
        {
            "transformer_task": _one_of("feature-extraction"),
            "modality_config": _reads("last_hidden_state"),
            "module_output_name": _one_of("token_embeddings"),
        },
        {"truncate_dim": lambda value: value is None or _size(value)},
    ),
    "CrossEncoder": (
        {
            "transformer_task": _one_of("sequence-classification"),
            "modality_config": _reads("logits"),
            "module_output_name": _one_of("scores"),
        },
        {"activation_fn": _anything, "keep_in_fp32_modules": _one_of(None, [])},
    ),
}


@dataclass(frozen=True)
class Module:
    """`config` is as it was saved, so that whatever runs a module and its check each read it."""

    kind: str
    config: Mapping[str, Any] = field(default_factory=dict)
    weights: Path | None = None


@dataclass(frozen=True)
class Pooling:
    """A Pooling module and those after it. Of their result, the first `width` values are kept."""

    modules: tuple[Module, ...] = (Module("Pooling"),)
    width: int | None = None

    @property
    def modes(self) -> list[str]:
        config = self.modules[0].config
        named = config.get("pooling_mode") or [m for key, m in _SWITCHES.items() if config.get(key)]
        return [named] if isinstance(named, str) else list(named or ["mean"])

    def describe(self) -> dict[str, Any]:
        """For a manifest."""
        return {
            "pooling": self.modes,
            "normalize": any(module.kind == "Normalize" for module in self.modules),
            "modules": [{"type": module.kind, **module.config} for module in self.modules[1:]],
            "truncate_dim": self.width,
        }


def read_pooling(source: ModelSource) -> Pooling | None:
    """None for a model with no `modules.json`, and for a cross-encoder."""
    if not (entries := source.modules):
        return None
    settings = source.read_json(MODEL_CONFIG) or {}
    if (model_type := settings.pop("model_type", "SentenceTransformer")) not in tuple(_KINDS):
        raise ToolError(
            f"{source.name} is a {model_type!r:.60} model, by {MODEL_CONFIG}; "
            f"only {' and '.join(_KINDS)} models are supported"
        )
    kinds = _chain(source, entries, pools=model_type != "CrossEncoder")
    transformer_keys, model_keys = _KINDS[model_type]
    _require(source, *transformer_config(source), _TRANSFORMER | transformer_keys)
    _require(source, MODEL_CONFIG, settings, _MODEL | model_keys)
    if len(kinds) == 1:
        return None
    modules = [_module(source, k, e["path"]) for k, e in zip(kinds[1:], entries[1:], strict=True)]
    whole = Pooling(tuple(modules))
    full, kept = _checked_width(source, whole), settings.get("truncate_dim")
    return whole if kept and 0 < full <= kept else Pooling(whole.modules, kept)


def _chain(source: ModelSource, entries: list[dict[str, Any]], pools: bool) -> list[str]:
    """The kind of each module. A class of another library keeps its whole name."""
    kinds = [
        name.rpartition(".")[2] if name.startswith("sentence_transformers.") else name
        for name in (entry["type"] for entry in entries)
    ]
    later = [kind for kind in _MODULES if kind != "Pooling"]
    start = ["Transformer", "Pooling"] if pools else ["Transformer"]
    if kinds[:2] != start or not set(kinds[2:]) <= set(later):
        chain = f"Transformer, Pooling and then any of {', '.join(later)}"
        raise ToolError(
            f"{source.name}: {MODULES} chains {', '.join(kinds):.200}; "
            f"only {chain if pools else 'a lone Transformer'} is supported"
        )
    rules = dict.fromkeys(("idx", "name", "path", "type"), _anything)
    for entry in entries:
        _require(source, MODULES, entry, rules | {"kwargs": _one_of(None, [])})
    first = PurePosixPath(entries[0]["path"])
    if first.parts and member(source.folder, str(first / CONFIG)).is_file():
        raise ToolError(
            f"{source.name}: {MODULES} keeps the Transformer in {first}; "
            "save the model again with a current sentence-transformers"
        )
    return kinds


def _require(
    source: ModelSource, file: str, config: Mapping[str, Any], rules: Mapping[str, Rule]
) -> None:
    for key, value in config.items():
        if key not in rules or not rules[key](value):
            refuse_setting(source, file, key, value)


def _module(source: ModelSource, kind: str, folder: str) -> Module:
    file = str(PurePosixPath(folder, CONFIG))
    config = source.read_json(file) if folder else None
    if config is None and kind not in ("Normalize", "Dropout"):
        raise ToolError(f"{source.name}: the {kind} module in {folder!r} has no {CONFIG}")
    _require(source, file, config or {}, _MODULES[kind])
    if kind not in ("Dense", "LayerNorm"):
        return Module(kind, config or {})
    if not (weights := member(source.folder, str(PurePosixPath(folder, WEIGHTS)))).is_file():
        raise ToolError(f"{source.name}: {folder} has no {WEIGHTS}; pickles are never read")
    return Module(kind, config or {}, weights)


def _checked_width(source: ModelSource, pooling: Pooling) -> int:
    """Of the last module's result; 0 if unknown. Each module's file must hold just the tensors
    that its config and its input call for."""
    text = facts.text_config(source.read_json(CONFIG) or {})
    width = (facts.size_of(text, "hidden_size", "dim", "d_model") or 0) * len(pooling.modes)
    for module in pooling.modules:
        if module.weights is None:
            continue
        found = {name: t.shape for name, t in read_header(module.weights).tensors.items()}
        config, shape = module.config, found.get("linear.weight", ())
        rows, columns = shape if len(shape) == 2 else (1, 1)
        width = width or config.get("dimension", columns)
        wanted: dict[str, tuple[int, ...]] = {"norm.weight": (width,), "norm.bias": (width,)}
        if module.kind == "Dense":
            rows = config.get("out_features", max(rows, 1))
            wanted = {"linear.weight": (rows, width)}
            if config.get("bias", "linear.bias" in found):
                wanted["linear.bias"] = (rows,)
            if config.get("use_residual") and rows != width:
                wanted["residual.weight"] = (rows, width)
            width = rows
        if found != wanted:
            listed = ", ".join(f"{name} {list(shape)}" for name, shape in wanted.items())
            raise ToolError(f"{module.weights} does not fit its module, which needs just {listed}")
    return width
