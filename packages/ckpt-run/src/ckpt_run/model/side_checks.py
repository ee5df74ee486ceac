"""Refusing a damaged tokenizer or settings file, so that it is not passed on."""

import re
from pathlib import Path

from manifest_common.disk.files import json_bytes, parse_json_object, read_json, refuse_lfs_pointer
from manifest_common.errors import ToolError

_VOCABULARIES = ("vocab.txt", ".model")
_OPEN_STRING = rb'"[^"\\\0-\x1f]*(?:\\.[^"\\\0-\x1f]*)*'
# Parsed, a large vocabulary takes several times the memory of a whole cut by position. So runs of
# well-formed entries are dropped first. Other strings are matched to stay out of their insides.
_ENTRIES = re.compile(
    rb'(?:S"\s*:\s*\d+\s*,\s*){2,256}'
    rb'|(?:(?:S"|\[\s*S"\s*,\s*(?:S"|-?\d[-+.\deE]*)\s*\])\s*,\s*){3,256}'
    rb'|(S"?)'.replace(b"S", _OPEN_STRING)
)


def require_intact(path: Path) -> None:
    """Check as much of a side file as can be checked without the library that reads it."""
    if path.name == "tokenizer.json":
        _check_tokenizer(path)
    elif path.name in ("tokenizer_config.json", "special_tokens_map.json", "vocab.json"):
        parse_json_object(json_bytes(path), path)
    elif path.suffix == ".json":
        read_json(path)
    else:
        with path.open("rb") as file:
            refuse_lfs_pointer(start := file.read(64), path)
        if not start and path.name.endswith(_VOCABULARIES):
            raise ToolError(f"the tokenizer file {path} is empty; download it again")


def _check_tokenizer(path: Path) -> None:
    outline = _ENTRIES.sub(rb"\1", json_bytes(path))
    try:
        model = parse_json_object(outline, path).get("model")
    except ToolError:
        raise ToolError(f"{path} is cut short or damaged; download it again") from None
    if not (isinstance(model, dict) and isinstance(model.get("vocab"), dict | list)):
        raise ToolError(f"{path} is not a tokenizer: it has no `model.vocab`; download it again")
