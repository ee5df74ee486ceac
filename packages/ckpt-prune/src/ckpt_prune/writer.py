"""Carry out a plan: copy byte ranges through one small buffer, hashing them on the way."""

import hashlib
from collections.abc import Iterator, Mapping, Sequence
from io import FileIO
from itertools import groupby
from pathlib import Path

from ckpt_prune.planning import Copy, Plan
from manifest_common import console
from manifest_common.errors import ToolError
from manifest_common.files import write_json
from manifest_common.hashing import Digest
from manifest_common.headers import encode_header
from manifest_common.layout import CONFIG
from manifest_common.models import ModelSource
from manifest_common.shards import copy_files, write_index

# Small enough to stay in the processor's cache while it is read, hashed and written.
CHUNK_BYTES = 2**18

_TEMPLATE, _PROCESSOR_TEMPLATE = "chat_template.jinja", "chat_template.json"


def write_checkpoint(
    plan: Plan, source: ModelSource, folder: Path, replaced: Mapping[str, bytes]
) -> dict[str, Digest]:
    """Write the planned files and return the shards' digests.

    `replaced` holds new bytes for some tensors, under their names in the source.
    """
    write_json(folder / CONFIG, plan.config)
    copy_files(source, plan.side_files, folder)
    if "vision" in plan.removed:
        _adopt_chat_template(source, folder)
    write_index(folder, plan.shards)
    return {
        name: _write_shard(folder / name, tensors, plan.metadata, replaced)
        for name, tensors in plan.shards.items()
    }


def _write_shard(
    path: Path, tensors: Sequence[Copy], metadata: Mapping[str, str], replaced: Mapping[str, bytes]
) -> Digest:
    header = encode_header(tensors, metadata)
    digest = hashlib.sha256(header)
    total = sum(-(-tensor.nbytes // CHUNK_BYTES) for tensor in tensors)
    # One thread does it all, since the input is being hashed on another.
    with path.open("wb") as file:
        file.write(header)
        for chunk in console.track(_chunks(tensors, replaced), f"Writing {path.name}", total):
            digest.update(chunk)
            file.write(chunk)
        return Digest(digest.hexdigest(), file.tell())


def _chunks(tensors: Sequence[Copy], replaced: Mapping[str, bytes]) -> Iterator[memoryview]:
    """Yield the tensors' bytes. Each chunk is overwritten by the next."""
    buffer = memoryview(bytearray(CHUNK_BYTES))
    for path, neighbours in groupby(tensors, lambda tensor: tensor.source.file):
        with FileIO(path) as file:
            for tensor in neighbours:
                if tensor.source.name in replaced:
                    yield memoryview(replaced[tensor.source.name])
                    continue
                file.seek(tensor.source.offset)
                left = tensor.nbytes
                while left:
                    count = file.readinto(buffer[:left])
                    if not count:
                        raise ToolError(f"{path} was truncated while it was being read")
                    yield buffer[:count]
                    left -= count


def _adopt_chat_template(source: ModelSource, folder: Path) -> None:
    """A multimodal model may keep its only template where just its processor looks for it."""
    template = (source.read_json(_PROCESSOR_TEMPLATE) or {}).get("chat_template")
    if isinstance(template, str) and not (folder / _TEMPLATE).exists():
        tokenizer = source.read_json("tokenizer_config.json") or {}
        if not tokenizer.get("chat_template"):
            (folder / _TEMPLATE).write_bytes(template.encode())
