"""The model's tokenizer: read from its own files, and copied into the bundle unchanged."""

from __future__ import annotations

import json
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tokenizers import Tokenizer

from manifest_common import ToolError
from manifest_common.disk.files import member, read_json_object, refuse_lfs_pointer
from manifest_common.model.layout import CONFIG, TOKENIZER_FILES
from manifest_common.model.shards import copy_files
from manifest_common.model.source import ModelSource

DECODER = "token_decoder.json"


def load_tokenizer(folder: Path) -> Tokenizer:
    """``tokenizer.json`` as it is: ``AutoTokenizer`` rebuilds some tokenizers with other ids."""
    path = member(folder, "tokenizer.json")
    if path.is_file():
        data = path.read_bytes()
        refuse_lfs_pointer(data, path)
        try:
            tokenizer = Tokenizer.from_str(data.decode(json.detect_encoding(data)))
        except Exception as error:  # the library raises nothing narrower
            raise ToolError(f"{path} is not a valid tokenizer: {error}") from error
    elif any((folder / name).is_file() for name in ("vocab.json", "tokenizer.model")):
        tokenizer = _from_older_files(folder)
    else:
        raise ToolError(f"{folder} has no tokenizer.json; copy the model's tokenizer files into it")
    tokenizer.no_padding()
    tokenizer.no_truncation()
    return tokenizer


def _from_older_files(folder: Path) -> Tokenizer:
    from transformers import AutoTokenizer

    try:
        built = AutoTokenizer.from_pretrained(
            folder, trust_remote_code=False, local_files_only=True
        )
        tokenizer: Tokenizer = built.backend_tokenizer
    except Exception as error:
        raise ToolError(
            f"{folder} has no tokenizer.json, and its other tokenizer files do not load: {error}"
        ) from error
    return tokenizer


def read_settings(folder: Path) -> dict[str, Any]:
    """``tokenizer_config.json`` over the older ``special_tokens_map.json``, with tokens as text."""
    settings: dict[str, Any] = {}
    for name in ("special_tokens_map.json", "tokenizer_config.json"):
        if (path := member(folder, name)).is_file():
            settings |= {k: v for k, v in read_json_object(path).items() if v is not None}
    return {
        key: value.get("content") if key.endswith("_token") and isinstance(value, dict) else value
        for key, value in settings.items()
    }


@dataclass(frozen=True)
class SpecialIds:
    bos: int | None
    eos: tuple[int, ...]
    pad: int | None


def special_ids(
    source: ModelSource, tokenizer: Tokenizer, text_config: Mapping[str, Any], width: int
) -> SpecialIds:
    """Chat models often name their end of turn in just one of these files, so EOS is the union."""
    settings = read_settings(source.folder)
    configs = (source.read_json("generation_config.json"), source.read_json(CONFIG), text_config)

    def ids(role: str) -> list[int]:
        given = [config.get(f"{role}_token_id") for config in configs if config]
        if isinstance(token := settings.get(f"{role}_token"), str):
            given.append(tokenizer.token_to_id(token))
        flat = (i for item in given for i in (item if isinstance(item, list) else [item]))
        return list(dict.fromkeys(i for i in flat if type(i) is int and 0 <= i < width))

    return SpecialIds(next(iter(ids("bos")), None), tuple(ids("eos")), next(iter(ids("pad")), None))


def write_tokenizer(source: ModelSource, tokenizer: Tokenizer, folder: Path) -> None:
    folder.mkdir()
    # swift-transformers reads config.json beside a tokenizer that it loads from a folder.
    copy_files(source, source.side_files((*TOKENIZER_FILES, CONFIG)), folder)
    if not (folder / "tokenizer.json").exists():
        (folder / "tokenizer.json").write_bytes(tokenizer.to_str().encode())
    pairs = sorted((index, token) for token, index in tokenizer.get_vocab().items())
    (folder / DECODER).write_bytes(json.dumps(dict(pairs), ensure_ascii=False).encode() + b"\n")
