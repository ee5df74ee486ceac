"""Laying out a checkpoint folder to write: shards, their index, and the side files."""

import shutil
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import TypeVar

from manifest_common.disk.files import write_json
from manifest_common.model.headers import DTYPE_BITS, TensorSpec
from manifest_common.model.layout import INDEX, WEIGHTS
from manifest_common.model.source import ModelSource

DEFAULT_MAX_SHARD_SIZE = "5GB"

Spec = TypeVar("Spec", bound=TensorSpec)


def plan_shards(groups: Iterable[Sequence[Spec]], max_bytes: int) -> dict[str, list[Spec]]:
    """File name -> tensors, in the order to write them. A group is never split across files.

    Wider types come first in each file, which keeps every tensor aligned for memory mapping.
    """
    shards: list[list[Spec]] = [[]]
    used = 0
    for group in groups:
        size = sum(tensor.nbytes for tensor in group)
        if shards[-1] and used + size > max_bytes:
            shards.append([])
            used = 0
        shards[-1].extend(group)
        used += size
    for shard in shards:
        shard.sort(key=lambda tensor: -DTYPE_BITS[tensor.dtype])
    if len(shards) == 1:
        return {WEIGHTS: shards[0]}
    return {
        f"model-{number:05}-of-{len(shards):05}.safetensors": shard
        for number, shard in enumerate(shards, 1)
    }


def write_index(folder: Path, shards: Mapping[str, Sequence[TensorSpec]]) -> None:
    """Write the index that transformers reads. One file needs none."""
    if len(shards) > 1:
        total = sum(tensor.nbytes for shard in shards.values() for tensor in shard)
        places = sorted((tensor.name, file) for file, shard in shards.items() for tensor in shard)
        write_json(folder / INDEX, {"metadata": {"total_size": total}, "weight_map": dict(places)})


def copy_files(source: ModelSource, names: Iterable[str], folder: Path) -> None:
    """Copy side files byte for byte. Saving a tokenizer through transformers can change its ids."""
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(source.folder / name, folder / name)
