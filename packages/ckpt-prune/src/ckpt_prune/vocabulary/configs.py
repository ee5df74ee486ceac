"""Token ids and vocabulary sizes in the model's settings, at any depth of any of its JSON files."""

import re
from collections.abc import Callable, Mapping
from typing import Any

from ckpt_prune.vocabulary.tokenizer_files import NewId, Numbers, ids_seen
from ckpt_run.model import facts
from manifest_common.errors import ToolError
from manifest_common.model.checkpoint import Checkpoint
from manifest_common.model.layout import CONFIG

_IDS = re.compile(
    r"(\w+_)?token_(ids?|index|indices)|(bos|eos|pad|padding|unk|mask|sep|cls)_(id|idx|index)"
    r"|(begin_)?suppress_tokens|(bad|force)_words_ids"
)
_ID_IN_PAIRS = {"sequence_bias": 0, "forced_decoder_ids": 1}
_SIZES = re.compile(r"((un)?padded_|true_)?vocab_size(_per_layer_input)?|n_vocab|n_words")
_MULTIPLES = ("pad_vocab_size_multiple", "make_vocab_size_divisible_by")
_OTHER_VOCABULARIES = ("type_vocab_size", "entity_vocab_size")
_LABELS = ("id2label", "label2id", "prompts")  # their keys are the user's words
_SETTINGS = re.compile(r"(.*config.*|special_tokens_map)\.json")


class Configs:
    def __init__(self, checkpoint: Checkpoint) -> None:
        source, config = checkpoint.source, checkpoint.require_config()
        self._name, self._size = source.name, facts.vocabulary(config)
        config = self._with_class_values(facts.with_class_sizes(config))
        names = filter(_SETTINGS.fullmatch, source.side_files())
        self._files = {name: source.read_json(name) or {} for name in names} | {CONFIG: config}

    def _with_class_values(self, config: dict[str, Any]) -> dict[str, Any]:
        """A cut renumbers the ids that a class takes by default, so the config must state them."""
        if isinstance(text := config.get("text_config"), dict):
            return config | {"text_config": self._with_class_values(text)}
        defaults = facts.class_defaults(config).items()
        return {k: i for k, i in defaults if _IDS.fullmatch(k) and i < (self._size or 0)} | config

    def named_ids(self, tokens: Mapping[int, str]) -> set[int]:
        """The ids that the settings name, and those that must keep their numbers."""
        config, files = self._files[CONFIG], self._files.values()
        found = ids_seen(lambda new_id: [self._rewritten(data, new_id, int) for data in files])
        if lacking := [i for i in found if i not in tokens and i < (self._size or 0)]:
            raise ToolError(
                f"the settings of {self._name} name token id {min(lacking)}, which its tokenizer "
                "lacks; correct the id, or remove it"
            )
        pad = facts.size_of(config, "pad_token_id") or 0
        # RoBERTa numbers its positions on from the padding id.
        counts_from_pad = facts.positions(config) != facts.positions(
            config | {"pad_token_id": pad + 1}
        )
        fixed = range(max(facts.FIRST_IDS, pad + 1) if counts_from_pad else facts.FIRST_IDS)
        return {index for index in (*found, *fixed) if index in tokens}

    def changed(self, numbers: Numbers, rows_below: Callable[[int], int]) -> dict[str, Any]:
        """The files that change, and always the config."""
        files = {}
        for name, data in self._files.items():
            new = self._rewritten(data, lambda index: numbers.get(index, index), rows_below)
            if added := data.get("added_tokens_decoder"):
                kept = (key for key in added if int(key) in numbers)
                new["added_tokens_decoder"] = {str(numbers[int(key)]): added[key] for key in kept}
            if new != data or name == CONFIG:
                files[name] = new
        return files

    def _rewritten(self, data: Mapping[str, Any], new_id: NewId, new_size: NewId) -> dict[str, Any]:
        new = dict(data)
        for key, value in data.items():
            if _IDS.fullmatch(key):
                new[key] = _each_id(value, new_id)
            elif key in _ID_IN_PAIRS and value:
                new[key] = self._pairs(key, value, new_id)
            elif isinstance(value, dict) and key not in _LABELS:
                # An audio codec or an image tokenizer has a vocabulary of its own.
                if value.get("vocab_size") in (None, self._size) or "vocab_offset" in value:
                    new[key] = self._rewritten(value, new_id, new_size)
            elif type(value) is not int or not value or key in _OTHER_VOCABULARIES:
                continue
            elif key in _MULTIPLES:
                new[key] = 1
            elif _SIZES.fullmatch(key):
                new[key] = new_size(value)
            elif "vocab" in key:
                raise ToolError(
                    f"{self._name} has the setting {key}, which seems tied to token ids, and "
                    "ckpt-prune has no rule for it"
                )
        return new

    def _pairs(self, key: str, pairs: Any, new_id: NewId) -> list[Any]:
        if not isinstance(pairs, list) or not all(isinstance(pair, list) for pair in pairs):
            raise ToolError(f"{self._name}: {key} must be a list of pairs")
        at = _ID_IN_PAIRS[key]
        return [[_each_id(v, new_id) if i == at else v for i, v in enumerate(p)] for p in pairs]


def _each_id(value: Any, new_id: NewId) -> Any:
    if isinstance(value, list):
        return [_each_id(item, new_id) for item in value]
    if isinstance(value, dict):
        return {key: _each_id(item, new_id) for key, item in value.items()}
    return new_id(value) if type(value) is int and value >= 0 else value
