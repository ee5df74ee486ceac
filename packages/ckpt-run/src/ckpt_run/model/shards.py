"""Laying out a checkpoint folder to write: shards, their index, and the side files."""

import shutil
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, TypeVar

from ckpt_run.model.side_checks import require_intact
from manifest_common.disk.files import StrPath, write_json
from manifest_common.errors import UsageError
from manifest_common.model.config import WEIGHTS_FIELD
from manifest_common.model.headers import DTYPE_BITS, TensorSpec
from manifest_common.model.layout import CONFIG, INDEX, WEIGHTS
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


def require_folder_name(output: StrPath) -> None:
    if Path(output).suffix == ".safetensors":
        raise UsageError(
            f"the output is a folder, which will hold {WEIGHTS}; "
            f"name it {Path(output).with_suffix('')}"
        )


def with_setting(config: Mapping[str, Any], names: Sequence[str], value: object) -> dict[str, Any]:
    """The config with those of these fields changed that it has, in its sub-models' too."""
    changed = dict(config)
    for key, item in config.items():
        if key in names:
            changed[key] = value
        elif isinstance(item, dict):
            changed[key] = with_setting(item, names, value)
    return changed


def with_dtype(config: Mapping[str, Any], dtype: object) -> dict[str, Any]:
    return with_setting(config, ("dtype", "torch_dtype"), str(dtype).removeprefix("torch."))


def copy_files(source: ModelSource, names: Iterable[str], folder: Path) -> None:
    """Copy side files byte for byte. Saving a tokenizer through transformers can change its ids.

    Only a config that names its weight file is rewritten, since the new files have the usual names.
    """
    source.refuse_pickles()
    for name in names:
        require_intact(source.folder / name)
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        if name == CONFIG and WEIGHTS_FIELD in (config := source.read_json(CONFIG) or {}):
            write_json(folder / name, {k: v for k, v in config.items() if k != WEIGHTS_FIELD})
        else:
            shutil.copyfile(source.folder / name, folder / name)
