"""Which of a folder's files hold the model: those that transformers would load."""

import shlex
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from pathlib import Path

from manifest_common.disk.files import member, read_json_object
from manifest_common.errors import ToolError
from manifest_common.model.config import WEIGHTS_FIELD
from manifest_common.model.layout import CONFIG, INDEX, SHARD, WEIGHTS, matching

_INDEX_SUFFIX = ".safetensors.index.json"
ADAPTER_FILES = ("adapter_config.json", "adapter_model.*", "*adapters.safetensors")


@dataclass(frozen=True)
class WeightFiles:
    """Relative names. `listed` is the index's map from each tensor to its shard."""

    files: tuple[str, ...]
    index: str | None = None
    listed: Mapping[str, str] = field(default_factory=dict)


def refuse_adapter(model: str, names: Collection[str]) -> None:
    if found := matching(names, ADAPTER_FILES):
        raise ToolError(
            f"{model} holds an adapter ({found[0]}), which is no model by itself; merge it into "
            f"its base model first, with `ckpt-run merge {shlex.quote(model)} -o DIR`"
        )


def choose_weights(
    model: str, names: Collection[str], named: str | None, local: Callable[[str], Path]
) -> WeightFiles:
    """Choose among a folder's file `names`. `named` is the file that its config points to.

    `local` gives the path of a file, once it is on disk.
    """
    if named is not None and not named.endswith((".safetensors", _INDEX_SUFFIX)):
        raise ToolError(
            f"{model}: `{WEIGHTS_FIELD}` names {named!r}, and only safetensors are read"
        )
    if named is not None and named not in names:
        raise ToolError(f"{model}: {named} is missing, which `{WEIGHTS_FIELD}` in {CONFIG} names")
    chosen = named or _by_name(model, names)
    if not chosen.endswith(_INDEX_SUFFIX):
        return lone_file(model, chosen)
    listed = _read_index(local(chosen))
    files = tuple(sorted(set(listed.values())))
    if missing := [name for name in files if name not in names and not local(name).is_file()]:
        raise ToolError(f"{model}: the shard {missing[0]} is missing; download it again")
    return WeightFiles(files, chosen, listed)


def lone_file(model: str, name: str) -> WeightFiles:
    if (shard := SHARD.search(name)) and int(shard[1]) > 1:
        raise ToolError(
            f"{model}: {name} is one of {shard[1]} shards; "
            f"give a folder that has them all and their {INDEX}"
        )
    return WeightFiles((name,))


def has_safetensors(names: Collection[str]) -> bool:
    """Beside a pickle that transformers would load, a file of an unusual name may be a head."""
    if matching(names, (WEIGHTS, f"*{_INDEX_SUFFIX}")):
        return True
    pickles = matching(names, ("pytorch_model*.bin",))
    return bool(matching(names, ("*.safetensors",))) and not pickles


def _by_name(model: str, names: Collection[str]) -> str:
    if usual := next((name for name in (WEIGHTS, INDEX) if name in names), None):
        return usual
    if len(indexes := matching(names, (f"*{_INDEX_SUFFIX}",))) == 1:
        return indexes[0]
    files = matching(names, ("*.safetensors",))
    if not files:
        raise ToolError(f"{model} has no .safetensors weights; give the folder that holds them")
    lone_file(model, files[0])
    if len(files) > 1:
        raise ToolError(
            f"{model} has {len(files)} .safetensors files and no {INDEX}; name the one to use"
        )
    return files[0]


def _read_index(index: Path) -> dict[str, str]:
    listed = read_json_object(index).get("weight_map")
    if not (isinstance(listed, dict) and listed and all(type(v) is str for v in listed.values())):
        raise ToolError(f"{index} has no `weight_map` from tensor names to file names")
    for name in set(listed.values()):
        member(index.parent, name)
    return {tensor: Path(name).as_posix() for tensor, name in listed.items()}
