"""What goes with a merged model: the adapter's tokenizer and settings, over the base's."""

import filecmp
import shutil
from pathlib import Path

from ckpt_run.merging.adapter import Adapter
from ckpt_run.model import facts
from ckpt_run.model.shards import copy_files
from ckpt_run.model.side_checks import require_intact
from ckpt_run.tokenizer.chat import stored_templates, template_file
from ckpt_run.tokenizer.loading import ModelTokenizer, NoTokenizer
from manifest_common import Checkpoint, ToolError
from manifest_common.disk.files import member, read_json_object, write_json
from manifest_common.model.layout import (
    CONFIG,
    RARE_VOCABULARIES,
    TOKENIZER_FILES,
    is_legal,
    matching,
)
from manifest_common.model.source import ModelSource

_VOCABULARIES = ("tokenizer.json", "vocab.*", "*.model", "tekken.json")
_TEMPLATES = ("chat_template.*", "additional_chat_templates/*")
_SETTINGS, _GENERATION = "tokenizer_config.json", "generation_config.json"


def copy_side_files(adapter: Adapter, base: Checkpoint, folder: Path) -> None:
    own = [name for name in adapter.side_files if name != CONFIG]
    names = set(base.source.side_files())
    has_template = bool(matching(own, _TEMPLATES) or stored_templates(adapter.source))
    # A file of the base's tokenizer could override one of the adapter's.
    outdated = set(matching(names, _TEMPLATES)) if has_template else set()
    if matching(own, _VOCABULARIES):
        tokenizer = matching(names, (*TOKENIZER_FILES, *RARE_VOCABULARIES))
        outdated |= set(tokenizer).difference(matching(names, _TEMPLATES))
        if _SETTINGS not in own:  # only these name the special tokens
            outdated -= {_SETTINGS, "special_tokens_map.json"}
    copy_files(base.source, sorted(names - outdated), folder)
    for name in own:
        source = adapter.source.folder / name
        require_intact(source)
        target = _beside_the_bases(source, folder) if is_legal(name) else folder / name
        target.parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(source, target)
    if _SETTINGS in own:
        _write_templates(adapter.source if has_template else base.source, folder)
    elif _SETTINGS in names:
        _drop_outdated_settings(own, has_template, folder)


def _write_templates(owner: ModelSource, folder: Path) -> None:
    """As files, which outlast a replaced config, and which tokenizers and processors both read."""
    if not (folder / template_file("default")).exists():
        for name, text in stored_templates(owner).items():
            path = member(folder, template_file(name))
            path.parent.mkdir(exist_ok=True)
            path.write_bytes(text.encode())


def _drop_outdated_settings(own: list[str], has_template: bool, folder: Path) -> None:
    """Of the base's tokenizer config, what the adapter's files now say."""
    before = read_json_object(folder / _SETTINGS)
    settings = dict(before)
    if has_template:
        settings.pop("chat_template", None)
    if "tokenizer.json" in own:
        settings.pop("added_tokens_decoder", None)
    if settings != before:
        write_json(folder / _SETTINGS, settings)


def add_stop_tokens(adapter: Adapter, folder: Path) -> None:
    """Tuning often brings a new end of turn, and transformers stops only at those in one file."""
    if not matching(adapter.side_files, (CONFIG, *TOKENIZER_FILES)):
        return
    merged = ModelSource(folder)
    config = merged.read_json(CONFIG) or {}
    if (generation := merged.read_json(_GENERATION)) is None:
        fields = dict(facts.text_config(config))
        fields |= {key: value for key, value in config.items() if value is not None}
        generation = {k: fields.get(k) for k in ("bos_token_id", "eos_token_id", "pad_token_id")}
    stops = _ids(generation.get("eos_token_id"))
    try:
        trained = list(ModelTokenizer(merged).special_ids(facts.vocabulary(config) or 0).eos)
    except NoTokenizer:
        trained = _ids(config.get("eos_token_id"))
    if new := [index for index in trained if index not in stops]:
        write_json(folder / _GENERATION, generation | {"eos_token_id": [*stops, *new]})


def _ids(value: object) -> list[int]:
    return [i for i in (value if isinstance(value, list) else [value]) if isinstance(i, int)]


def _beside_the_bases(licence: Path, folder: Path) -> Path:
    """The terms of the base, and of adapters that were merged into it, still apply."""
    target = folder / licence.name
    while not (target.exists() and filecmp.cmp(licence, target, shallow=False)):
        target = target.with_name(f"{target.name}.adapter")
        if not target.exists():
            break
    return target


def require_rows_for_tokens(adapter: Adapter, base: Checkpoint, vocabulary: int | None) -> None:
    """Refuse an adapter that was trained with added tokens, and saved without their rows."""
    pad = facts.size_of(adapter.source.read_json(CONFIG) or {}, "pad_token_id") or 0
    last = max(_last_added(adapter.source), pad)
    if vocabulary and last >= vocabulary and last > _last_added(base.source):
        raise ToolError(
            f"the tokenizer of {adapter.source.name} adds tokens up to id {last:,}, and the table "
            f"has {vocabulary:,} rows; save the adapter with save_embedding_layers=True"
        )


def _last_added(source: ModelSource) -> int:
    added = (source.read_json("tokenizer.json") or {}).get("added_tokens")
    ids = (token.get("id") for token in added or () if isinstance(token, dict))
    return max((index for index in ids if isinstance(index, int)), default=-1)
