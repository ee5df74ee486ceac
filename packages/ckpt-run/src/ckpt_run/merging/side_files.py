"""What goes with a merged model: the adapter's tokenizer and settings, over the base's."""

import filecmp
import shutil
from pathlib import Path

from ckpt_run.merging.adapter import Adapter
from ckpt_run.model.shards import copy_files
from ckpt_run.model.side_checks import require_intact
from manifest_common import Checkpoint, ToolError
from manifest_common.model.layout import CONFIG, TOKENIZER_FILES, is_legal, matching
from manifest_common.model.source import ModelSource

_VOCABULARIES = ("tokenizer.json", "vocab.*", "*.model")
_TEMPLATES = ("chat_template.*", "additional_chat_templates/*")


def copy_side_files(adapter: Adapter, base: Checkpoint, folder: Path) -> None:
    own = [name for name in adapter.side_files if name != CONFIG]
    names = base.source.side_files()
    # A file of the base's tokenizer could override one of the adapter's.
    outdated: tuple[str, ...] = ()
    if matching(own, _VOCABULARIES):
        outdated = TOKENIZER_FILES
    elif (adapter.source.read_json("tokenizer_config.json") or {}).get("chat_template"):
        outdated = _TEMPLATES
    copy_files(base.source, sorted(set(names).difference(matching(names, outdated))), folder)
    for name in own:
        source = adapter.source.folder / name
        require_intact(source)
        target = _beside_the_bases(source, folder) if is_legal(name) else folder / name
        target.parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(source, target)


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
    last = _last_added(adapter.source)
    if vocabulary and last >= vocabulary and last > _last_added(base.source):
        raise ToolError(
            f"the tokenizer of {adapter.source.name} adds tokens up to id {last:,}, and the table "
            f"has {vocabulary:,} rows; save the adapter with save_embedding_layers=True"
        )


def _last_added(source: ModelSource) -> int:
    added = (source.read_json("tokenizer.json") or {}).get("added_tokens")
    ids = (token.get("id") for token in added or () if isinstance(token, dict))
    return max((index for index in ids if isinstance(index, int)), default=-1)
