"""A model's decoding settings: those of its files that change what transformers generates."""

from __future__ import annotations

import json
from collections.abc import Callable, Mapping
from typing import Any

from ckpt_run.model.facts import text_config
from manifest_common import ToolError
from manifest_common.model.layout import CONFIG
from manifest_common.model.source import ModelSource

Settings = Mapping[str, Any]
# What a value must be, and the test of that, which is also given the size of the vocabulary.
_Kind = tuple[str, Callable[[Any, int], bool]]

FILE = "generation_config.json"
_DEFAULT_TOP_K = 50  # transformers', for a model that samples
_LARGEST = 2**31


def _is_number(value: Any, least: float = -_LARGEST, most: float = _LARGEST) -> bool:
    return type(value) in (int, float) and least <= value <= most


def _is_count(value: Any, below: int = _LARGEST) -> bool:
    return type(value) is int and 0 <= value < below


def _each(values: Any, test: Callable[[Any], bool]) -> bool:
    return isinstance(values, list) and bool(values) and all(map(test, values))


def _are_ids(values: Any, vocab: int) -> bool:
    return _each(values, lambda value: _is_count(value, vocab))


def _is_pair(value: Any, first: Callable[[Any], bool]) -> bool:
    return isinstance(value, list) and len(value) == 2 and first(value[0]) and _is_number(value[1])


_COUNT: _Kind = ("a whole number", lambda v, _: _is_count(v))
_LENGTH: _Kind = ("a whole number above 0", lambda v, _: _is_count(v) and v > 0)
_AMOUNT: _Kind = ("a number of at least 0", lambda v, _: _is_number(v, 0))
_FACTOR: _Kind = ("a number above 0", lambda v, _: _is_number(v, 1e-9))
_SHARE: _Kind = ("a number from 0 to 1", lambda v, _: _is_number(v, 0, 1))
_PART: _Kind = ("a number above 0, up to 1", lambda v, _: _is_number(v, 1e-9, 1))
_CUTOFF: _Kind = ("a number below 1", lambda v, _: _is_number(v, 0) and v < 1)
_IDS: _Kind = ("a list of token ids", lambda v, _: _are_ids(v, _LARGEST))

# What `generate` applies: the kind of each setting, and the value at which it does nothing.
APPLIED: Mapping[str, tuple[_Kind, Any]] = {
    "do_sample": (("true or false", lambda v, _: type(v) is bool), False),
    "temperature": (_AMOUNT, 1),
    "top_h": (_PART, None),
    "top_k": (_COUNT, None),
    "top_p": (_SHARE, 1),
    "min_p": (_SHARE, 0),
    "typical_p": (_PART, 1),
    "epsilon_cutoff": (_CUTOFF, 0),
    "eta_cutoff": (_CUTOFF, 0),
    "repetition_penalty": (_FACTOR, 1),
    "encoder_repetition_penalty": (_FACTOR, 1),
    "no_repeat_ngram_size": (_COUNT, 0),
    "encoder_no_repeat_ngram_size": (_COUNT, 0),
    "sequence_bias": (
        (
            "a list of [token ids, bias] within the vocabulary",
            lambda v, n: _each(v, lambda pair: _is_pair(pair, lambda ids: _are_ids(ids, n))),
        ),
        [],
    ),
    "bad_words_ids": (
        (
            "lists of token ids within the vocabulary",
            lambda v, n: _each(v, lambda ids: _are_ids(ids, n)),
        ),
        [],
    ),
    "suppress_tokens": (_IDS, []),
    "begin_suppress_tokens": (_IDS, []),
    "forced_bos_token_id": (("a token id within the vocabulary", _is_count), None),
    "forced_eos_token_id": (
        ("token ids within the vocabulary", lambda v, n: _is_count(v, n) or _are_ids(v, n)),
        None,
    ),
    "exponential_decay_length_penalty": (
        ("[start, factor]", lambda v, _: _is_pair(v, _is_count)),
        None,
    ),
    "min_length": (_COUNT, 0),
    "min_new_tokens": (_COUNT, None),
    "max_length": (_LENGTH, 20),  # older releases saved this default in every config
    "max_new_tokens": (_LENGTH, None),
    "max_time": (_AMOUNT, None),
    "stop_strings": (
        (
            "a text, or a list of texts",
            lambda v, _: _each(v if type(v) is list else [v], lambda s: type(s) is str and s != ""),
        ),
        [],
    ),
}
# What it refuses, since each is another way to search, with the value at which it is off.
REFUSED: Mapping[str, Any] = {
    "num_beams": 1,
    "num_return_sequences": 1,
    "penalty_alpha": 0,
    "guidance_scale": 1,
    "token_healing": False,
    "force_bos_token_to_be_generated": False,
    "dola_layers": None,
    "constraints": None,
    "force_words_ids": None,
    "watermarking_config": None,
}


def read_settings(source: ModelSource, vocab: int) -> dict[str, Any]:
    """As in transformers, `config.json` counts only where there is no generation config."""
    name, given = FILE, source.read_json(FILE)
    if given is None:
        name, config = CONFIG, source.require_config()
        given = {**text_config(config), **{k: v for k, v in config.items() if v is not None}}
    return checked(given, vocab, f"{source.name}: {name}")


def checked(given: Settings, vocab: int, where: str) -> dict[str, Any]:
    """The settings that have an effect. A value of the wrong kind is refused."""
    settings = {k: given[k] for k, off in REFUSED.items() if given.get(k) not in (None, off)}
    for key, ((kind, fits), off) in APPLIED.items():
        if (value := given.get(key)) not in (None, off):
            if not fits(value, vocab):
                raise ToolError(f"{where}: {key} must be {kind}, not {json.dumps(value)[:60]}")
            settings[key] = value
    try:
        json.dumps(settings, allow_nan=False, ensure_ascii=False).encode()
    except ValueError:
        raise ToolError(
            f"{where}: a decoding setting holds NaN, or text that is not valid"
        ) from None
    if settings.get("do_sample"):
        settings.setdefault("top_k", _DEFAULT_TOP_K)
        settings.pop("penalty_alpha", None)  # for greedy search alone
    return settings


def refused(settings: Settings) -> list[str]:
    return [key for key in settings if key in REFUSED]
