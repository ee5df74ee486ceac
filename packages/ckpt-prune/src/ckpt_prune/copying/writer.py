"""Carry out a plan: copy byte ranges through one small buffer, hashing them on the way."""

from collections.abc import Iterable, Mapping
from pathlib import Path

from ckpt_prune.copying.passes import Reader
from ckpt_prune.cuts.cut_plan import Copy, Plan
from ckpt_prune.layer_lists import runs
from ckpt_run.format.shard_writer import write_in_order
from ckpt_run.model.shards import copy_files
from manifest_common.disk.files import write_json
from manifest_common.disk.hashing import Digest
from manifest_common.model.layout import CONFIG
from manifest_common.model.source import ModelSource

_TEMPLATE, _PROCESSOR_TEMPLATE = "chat_template.jinja", "chat_template.json"
_TOKENIZER_SETTINGS = "tokenizer_config.json"


def write_checkpoint(
    plan: Plan, reader: Reader, folder: Path, replaced: Mapping[str, bytes]
) -> dict[str, Digest]:
    """Write the planned files and return the shards' digests.

    `replaced` holds new bytes for some tensors, under their names in the source.
    """
    source = reader.checkpoint.source
    write_json(folder / CONFIG, plan.config)
    copy_files(source, plan.side_files, folder)
    if "vision" in plan.removed:
        _adopt_chat_template(source, folder)
        _forget_processor(source, folder)

    def contents(tensor: Copy) -> Iterable[memoryview]:
        if tensor.sliced is not None and plan.dropped:
            depth = len(plan.kept) + len(plan.dropped)
            return reader.slices(tensor.source, tensor.sliced, depth, runs(plan.kept))
        new = replaced.get(tensor.source.name)
        return reader.chunks(tensor.source) if new is None else [memoryview(new)]

    return write_in_order(folder, plan.shards, plan.metadata, contents)


def _forget_processor(source: ModelSource, folder: Path) -> None:
    """AutoProcessor builds the class that the tokenizer names, and would miss its files."""
    settings = source.read_json(_TOKENIZER_SETTINGS) or {}
    if settings.pop("processor_class", None):
        write_json(folder / _TOKENIZER_SETTINGS, settings)


def _adopt_chat_template(source: ModelSource, folder: Path) -> None:
    """A multimodal model may keep its only template where just its processor looks for it."""
    template = (source.read_json(_PROCESSOR_TEMPLATE) or {}).get("chat_template")
    if isinstance(template, str) and not (folder / _TEMPLATE).exists():
        tokenizer = source.read_json(_TOKENIZER_SETTINGS) or {}
        if not tokenizer.get("chat_template"):
            (folder / _TEMPLATE).write_bytes(template.encode())
