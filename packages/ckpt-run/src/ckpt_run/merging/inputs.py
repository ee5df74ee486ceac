"""Opening an adapter, and the base that it was trained on."""

import shlex
from dataclasses import replace
from pathlib import Path

from ckpt_run.format.records import quantized_weights
from ckpt_run.merging import mlx_format, peft_format
from ckpt_run.merging.adapter import SETTINGS, Adapter
from ckpt_run.model import foreign
from ckpt_run.weights import FLOAT_TYPES
from manifest_common import Checkpoint, ToolError, UsageError, open_checkpoint
from manifest_common.artifacts.inputs import is_stdin
from manifest_common.disk.files import StrPath
from manifest_common.disk.stamps import Unchanged
from manifest_common.manifest import Input
from manifest_common.model import layout
from manifest_common.model.source import ModelSource, locate_model
from manifest_common.terminal import console


def open_adapter(spec: StrPath, revision: str | None = None) -> Adapter:
    given = locate_model(spec, revision)
    source = replace(given, file=None)
    name = source.name
    # mlx-lm keeps earlier steps beside the last, as 0000100_adapters.safetensors.
    mlx_weights = mlx_format.WEIGHTS
    if given.file and given.file.name.endswith(mlx_weights):
        mlx_weights = given.file.name
    # A trainer may save again while the base loads.
    as_read = Unchanged(source.fetch([SETTINGS, peft_format.WEIGHTS, mlx_weights]))
    if (stated := source.read_json(SETTINGS)) is None:
        raise _no_adapter(given)
    is_mlx = mlx_format.is_mlx(stated)
    library = mlx_format if is_mlx else peft_format
    weights = mlx_weights if is_mlx else peft_format.WEIGHTS
    settings = library.read_settings(stated, name)
    if not (source.folder / weights).is_file():
        raise ToolError(
            f"{name} has no {weights}; a pickle (adapter_model.bin) or an .npz file is never read, "
            "so load the adapter and save it again as safetensors"
        )
    if not (stored := source.header(weights).tensors):
        raise ToolError(f"{name}: {weights} holds no tensors; save the adapter again")
    tensors = library.sort_tensors(stored, settings)
    for parts in tensors.parts.values():
        for part in parts.values():
            if part.dtype not in FLOAT_TYPES:
                raise ToolError(f"{name}: {part.name} has the type {part.dtype}, which is not read")
    return Adapter(source, settings, weights, tensors, is_mlx, _side_files(source), as_read)


def _no_adapter(source: ModelSource) -> ToolError:
    remedy = "give the folder that peft or mlx-lm saved the adapter in"
    if inner := sorted(source.folder.glob(f"*/{SETTINGS}")):
        remedy += f", such as {inner[-1].parent}"
    elif found := source.other_format():
        remedy = f"{found.file} is in {found.title} format, so {remedy}"
    return ToolError(f"{source.name} has no {SETTINGS}; {remedy}")


def _side_files(source: ModelSource) -> list[str]:
    """The tokenizer and whatever else was saved with the adapter. No trained weight is lost."""
    names = replace(source, without_adapter=True).side_files(("*", "*/*", "*/*/*"))
    parts = layout.fixed_parts(source.folder, names)
    loose = layout.loose_weights(source.folder, names)
    if extra := [*loose, *(name for name in parts if name.endswith(layout.PICKLES))]:
        raise ToolError(
            f"{source.name}: {extra[0]} may hold trained weights, which the merge would lack; "
            "save them with `modules_to_save`, or move the file away to go without them"
        )
    return parts


def open_base(adapter: Adapter, base: StrPath | None, revision: str | None) -> Checkpoint:
    """`base`, or else the one that the adapter names."""
    if base is not None:
        source = locate_model(base, revision)
    elif revision is not None:
        raise UsageError("--base-revision needs --base")
    else:
        source = _named_base(adapter)
    if source.folder.resolve() == adapter.source.folder.resolve():
        source = replace(source, without_adapter=True)
    elif _has_weights_beside(adapter):
        console.note(f"merging into {source.name}, and not into the weights beside the adapter")
    return _open_plain(source)


def _has_weights_beside(adapter: Adapter) -> bool:
    return bool(adapter.source.side_files((layout.WEIGHTS, layout.INDEX)))


def _named_base(adapter: Adapter) -> ModelSource:
    """Never just the weights beside the adapter: trainers save the merged ones there."""
    name, named = adapter.source.name, adapter.settings.get("base_model_name_or_path")
    remedy = "give it with --base"
    if _has_weights_beside(adapter):
        remedy += (
            ". The weights beside the adapter may already hold its update: if so, move the "
            f"adapter's files away and use them; if not, pass --base {shlex.quote(name)}"
        )
    if not named or is_stdin(named):
        raise ToolError(f"{name} does not name its base model; {remedy}")
    try:
        pinned = None if Path(named).exists() else adapter.settings.get("revision")
        source = locate_model(named, pinned)
    except ToolError as error:
        raise ToolError(f"the base of {name}: {error}; {remedy}") from error
    if source.folder.resolve() == adapter.source.folder.resolve():
        raise ToolError(f"{name} names its own folder as its base model; {remedy}")
    return source


def require_unmerged(adapter: Input, base: Input, name: str) -> None:
    """Refuse the base `name` if its lineage shows that it holds this adapter's update."""
    for _, item in base.manifest.lineage() if base.manifest else ():
        if item.role == "adapter" and item.weights_sha256 == adapter.weights_sha256:
            raise ToolError(
                f"{name} already holds this adapter's update; use it as it is, or give the "
                "model that the adapter was trained on with --base"
            )


def _open_plain(source: ModelSource) -> Checkpoint:
    """QLoRA's adapters name a quantized base, which its config shows before any download."""
    if not (method := foreign.stated_quantization(source.require_config())):
        checkpoint = open_checkpoint(source)
        if not (method := foreign.quantization(checkpoint)):
            foreign.require_layout(checkpoint, towers=True)
            if not quantized_weights(checkpoint):
                return checkpoint
    raise ToolError(
        f"the base {source.name} is quantized with {method or foreign.TORCHAO}; "
        "give the model that it was made from with --base"
    )
