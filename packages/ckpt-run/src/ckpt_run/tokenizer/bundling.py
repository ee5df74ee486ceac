"""The tokenizer's files as a bundle holds them, and the room that a bundle needs for such files."""

import json
import re
from typing import Any

from tokenizers import AddedToken

from ckpt_run.model.side_checks import require_intact
from ckpt_run.tokenizer.loading import ModelTokenizer
from manifest_common.model.config import WEIGHTS_FIELD
from manifest_common.model.layout import CONFIG, TOKENIZER_FILES, is_legal

_PROCESSOR_TEMPLATE = "chat_template.json"
_ABSOLUTE = re.compile(r"[/\\~]|[A-Za-z]:[/\\]")
# The model card, metadata.json, and what a package holds beside its graph and weights.
_DESCRIPTION_BYTES = 16_000
_TOKEN_LINE_BYTES = 120  # of the card's Swift, for a token that it must spell out


def tokenizer_files(tokenizer: ModelTokenizer) -> dict[str, bytes]:
    """By name. They are the source's, in UTF-8 and without the paths of the saving machine."""
    source, files = tokenizer.source, {}
    for name in source.side_files((*TOKENIZER_FILES, CONFIG)):
        require_intact(source.folder / name)
        data = (source.folder / name).read_bytes()
        if name.endswith((".json", ".jinja")):
            data = data.decode(json.detect_encoding(data), "replace").encode()
        files[name] = _shareable(data) if name in (CONFIG, "tokenizer_config.json") else data
    # A processor's template, which swift-transformers would take over the tokenizer's own.
    own, other = tokenizer.config.get("chat_template"), source.read_json(_PROCESSOR_TEMPLATE) or {}
    if own and own != other.get("chat_template"):
        files.pop(_PROCESSOR_TEMPLATE, None)
    if "tokenizer.json" not in files:
        files["tokenizer.json"] = tokenizer.backend.to_str().encode()
    tokens = dict(sorted((index, token) for token, index in tokenizer.backend.get_vocab().items()))
    return files | {"token_decoder.json": json.dumps(tokens, ensure_ascii=False).encode() + b"\n"}


def unlisted_tokens(tokenizer: ModelTokenizer) -> dict[int, AddedToken]:
    """By id, the tokens that `tokenizer.json` lacks and the tokenizer's other files add."""
    if not (stored := tokenizer.source.read_json("tokenizer.json")):
        return {}
    listed = {token["id"] for token in stored.get("added_tokens") or ()}
    added = tokenizer.backend.get_added_tokens_decoder()
    return {index: added[index] for index in sorted(added.keys() - listed)}


def bytes_beside_package(tokenizer: ModelTokenizer, files: dict[str, bytes] | None = None) -> int:
    """A bound on all of a language model's bundle but its graph and weights.

    `files` are the tokenizer's, if the bundle has others than `tokenizer_files`.
    """
    source = tokenizer.source
    # The decoding settings go into metadata.json, indented.
    settings = {"generation": source.read_json("generation_config.json")}
    size = _DESCRIPTION_BYTES + len(json.dumps(settings, indent=2))
    spelled = (json.dumps(token.content) for token in unlisted_tokens(tokenizer).values())
    size += sum(_TOKEN_LINE_BYTES + 2 * len(text) for text in spelled)
    size += sum(path.stat().st_size for path in source.fetch(filter(is_legal, source.side_files())))
    return size + sum(map(len, (files or tokenizer_files(tokenizer)).values()))


def _shareable(config: bytes) -> bytes:
    def without_paths(fields: dict[str, Any]) -> dict[str, Any]:
        places = (key for key in fields if key.endswith(("_path", "_file", "_dir")))
        private = {key for key in places if _ABSOLUTE.match(str(fields[key]))} | {WEIGHTS_FIELD}
        dropped.update(private & fields.keys())
        return {key: value for key, value in fields.items() if key not in private}

    dropped: set[str] = set()
    kept = json.loads(config, object_hook=without_paths)
    return json.dumps(kept, indent=2).encode() + b"\n" if dropped else config
