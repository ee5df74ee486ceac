"""Quantize and save a model that is in memory."""

import json
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

import torch
from torch import Tensor, nn

from ckpt_run.format.errors import SelectionError
from ckpt_run.format.metadata import KEY, read_info
from ckpt_run.format.schemes import PACKINGS, Scheme, find_type
from ckpt_run.model.shards import copy_files, plan_shards, with_dtype
from ckpt_run.running.tensor_files import DTYPE_CODES, TensorWriter
from manifest_common import Output, UsageError
from manifest_common.disk.files import StrPath, write_json
from manifest_common.model.headers import TensorSpec
from manifest_common.model.layout import CONFIG, WEIGHTS, is_checkpoint_folder
from manifest_common.model.source import ModelSource
from manifest_common.terminal import console
from torchao_ckpt.in_memory import state_dicts
from torchao_ckpt.numerics import backend
from torchao_ckpt.numerics.devices import find_dtype
from torchao_ckpt.selection.hf_config import quantization_config
from torchao_ckpt.selection.layers import Role, layers_of_module, module_of
from torchao_ckpt.selection.recipe import Recipe, select, summarize_skips


@torch.no_grad()
def quantize_model(model: nn.Module, recipe: Recipe | None = None) -> list[str]:
    """Quantize a module in place, on its device. Returns the names of the quantized modules.

    What is left as it is, and why, is logged at INFO level to the `corefit` logger.
    """
    if recipe and recipe.is_solved:
        raise UsageError(
            f"--type {recipe.type} is made from a checkpoint; save the model, and quantize that"
        )
    if state_dicts.is_quantized(dict(model.named_parameters())):
        raise SelectionError("the model is already quantized")
    selection = select(layers_of_module(model), recipe or Recipe())
    for line in summarize_skips(selection.skipped):
        console.note(line)
    # Nothing is replaced until all has worked, so an error leaves the model as it was.
    replacements = {}
    for layer, scheme in selection.chosen.items():
        weight = model.get_parameter(layer.name)
        backend.require_device(scheme, weight.device, weight.dtype)
        parts = backend.round_weight(weight.detach().contiguous(), scheme)
        backend.require_finite_scales(layer.name, parts)
        record = backend.new_record(scheme, layer.shape, find_dtype(weight.dtype))
        replacements[layer] = nn.Parameter(backend.join(record, parts), requires_grad=False)
    for layer, parameter in replacements.items():
        for name in (layer.name, *layer.tied):
            set_parameter(model, name, parameter)
    return [module_of(layer.name) for layer in replacements]


def set_parameter(model: nn.Module, name: str, parameter: nn.Parameter | None) -> None:
    path, _, leaf = name.rpartition(".")
    model.get_submodule(path).register_parameter(leaf, parameter)


def save(
    model: nn.Module,
    path: StrPath,
    metadata: Mapping[str, str] | None = None,
    *,
    force: bool = False,
) -> Path:
    """Write a quantized module to one `.safetensors` file, or a transformers model to a folder."""
    layers = layers_of_module(model)
    quantized = [
        layer for layer in layers if backend.is_quantized_tensor(model.get_parameter(layer.name))
    ]
    roles = {layer.role for layer in quantized}
    # An untied head comes with --embeddings as well as with all-linear.
    wide = Role.LINEAR in roles or (Role.HEAD in roles and Role.TABLE not in roles)
    profile = "all-linear" if wide else "core"
    tensors, header = state_dicts.flatten(model.state_dict(), metadata, profile=profile)
    info = replace(read_info(header), embeddings="int8" if Role.TABLE in roles else None)
    header[KEY] = json.dumps(info.to_dict())

    if Path(path).suffix == ".safetensors":
        with Output(path, "checkpoint", force=force) as out:
            _write_file(out.staging, tensors, header)
            out.commit()
        return out.path

    config = getattr(model, "config", None)
    if config is None or not hasattr(model, "save_pretrained"):
        raise UsageError(
            f"{path}: only a transformers model makes a folder; name a .safetensors file"
        )
    tile_packed = info.packing_format == PACKINGS["tile-packed"]
    scheme = Scheme(find_type(info.quantization_type), info.group_size or 0, tile_packed)
    settings = json.loads(config.to_json_string()) | {
        "architectures": [type(model).__name__],
        "dtype": info.compute_dtype,
    }
    settings = with_dtype(settings, find_dtype(info.compute_dtype))
    names = {layer.name for layer in quantized}
    settings["quantization_config"] = quantization_config(scheme, layers, names)
    with Output(
        path, "checkpoint", force=force, folder=is_checkpoint_folder, keeps_contents=True
    ) as out:
        _keep_side_files(out.path, out.staging)
        _write_file(out.staging / WEIGHTS, tensors, header)
        write_json(out.staging / CONFIG, settings)
        if generation := getattr(model, "generation_config", None):
            generation.to_json_file(out.staging / "generation_config.json")
        out.commit()
    return out.path


def _keep_side_files(folder: Path, staging: Path) -> None:
    """Saving over a checkpoint replaces its weights and config, and leaves its tokenizer."""
    source = ModelSource(folder)
    copy_files(source, source.side_files(), staging)


def _write_file(path: Path, tensors: Mapping[str, Tensor], header: Mapping[str, str]) -> None:
    # Not `save_file`, which orders the metadata differently on each run.
    specs = [TensorSpec(name, DTYPE_CODES[t.dtype], tuple(t.shape)) for name, t in tensors.items()]
    (ordered,) = plan_shards([specs], max_bytes=0).values()
    writer = TensorWriter(path.parent, {path.name: ordered}, header)
    for name, tensor in tensors.items():
        writer.append(name, tensor)
    writer.finish()
