"""Checkpoints of tiered weights, written and dequantized here as docs/formats.md specifies them."""

import json
import zlib
from typing import NamedTuple

import export_models as models
import numpy as np
import torch
from safetensors.torch import save_file
from transformers.pytorch_utils import Conv1D

TABLE = [(64, 8, 1), (96, 6, 32), (128, 4, 16), (96, 3, 8)]
INFO = {
    "format_version": 1,
    "backend": "torchao",
    "backend_version": "0.18.0",
    "quantization_type": "int8_coarse",
    "compute_dtype": "float32",
    "profile": "full",
    "quantized_modules": 15,
}


class Layout(NamedTuple):
    tiers: list
    transform: str | None = None
    rotation: int = 1
    ordered: bool = False
    row_scales: bool = True


def packed(codes, bits):
    stream = codes.view(np.uint8)[..., None] >> np.arange(bits) & 1
    return np.packbits(stream.reshape(len(codes), -1), 1, "little")


def random_tier(random, width, row_scales, count, bits, group, block=0):
    """Its stored parts, its codes, and its rows."""
    scale = random.uniform(1, 2, (count, width // (block or width))).astype(np.float16)
    if block:
        codes = random.integers(-8, 8, (count, width), np.int8)
        scale *= random.choice(np.float16([-1 / 48, 1 / 48]), scale.shape)
        rows = codes * scale.astype(np.float32).repeat(block, 1)
        return {"qdata": packed(codes, 4), "scale": scale}, codes, rows
    if bits == 8:
        codes, scale = random.integers(-127, 128, (count, width), np.int8), scale / np.float16(512)
        return {"qdata": codes, "scale": scale[:, 0]}, codes, codes * scale.astype(np.float32)
    codes = random.integers(0, 2**bits, (count, width), np.uint8)
    palette = random.normal(0, 0.12, (count // group, 2**bits)).astype(np.float16)
    parts = {"qdata": packed(codes, bits), "palette": palette}
    rows = np.take_along_axis(palette.repeat(group, 0), codes, 1).astype(np.float32)
    if row_scales:
        return parts | {"scale": scale[:, 0]}, codes, rows * scale
    return parts, codes, rows


def random_weight(random, layout, width, columns):
    """The stored parts, each tier's codes, and the matrix that they stand for."""
    made = [random_tier(random, width, layout.row_scales, *tier) for tier in layout.tiers]
    parts = {f"{k}{n or ''}": v for n, (own, _, _) in enumerate(made) for k, v in own.items()}
    matrix, turn = np.concatenate([rows for _, _, rows in made]), np.ones((1, 1))
    while len(turn) < layout.rotation:
        turn = np.kron([[1, 1], [1, -1]], turn) / 2**0.5
    matrix = matrix @ np.kron(np.eye(width // layout.rotation), turn)
    if layout.transform == "mixing":
        parts["mixing"] = random.normal(0, width**-0.5, (width, width)).astype(np.float16)
        matrix = matrix @ parts["mixing"].astype(np.float32)
    elif layout.transform == "columns":
        parts["columns"] = columns.uniform(0.3, 1, width).astype(np.float16)
        matrix = matrix * parts["columns"]
    if layout.ordered:
        parts["order"] = random.permutation(len(matrix)).astype(np.int32)
        matrix = matrix[parts["order"]]
    return parts, [codes for _, codes, _ in made], matrix


@torch.no_grad()
def write_tiered(folder, family, tensor_class, choose, shared=False, info=None):
    """The model with the values of the checkpoint written, and each module's parts and codes.

    `choose(number, rows, is_table)` gives a matrix's layout. With `shared`, the matrices of one
    parent module and width have the same `columns`.
    """
    model, random = models.make_model(family), np.random.default_rng(0)
    models.save(model, folder)
    tables = (model.get_input_embeddings(), model.get_output_embeddings())
    tensors, records, stored = {}, {}, {}
    for name, weight in model.named_parameters():
        path = name.rpartition(".")[0]
        module = model.get_submodule(path)
        transposed, is_table = isinstance(module, Conv1D), module in tables
        if weight.ndim != 2 or not (is_table or transposed or isinstance(module, torch.nn.Linear)):
            tensors[name], records[name] = weight.data, {"_type": "Tensor"}
            continue
        matrix = weight.T if transposed else weight
        layout = choose(len(stored), len(matrix), is_table)
        parent = np.random.default_rng(zlib.crc32(path.rpartition(".")[0].encode()))
        parts, codes, values = random_weight(
            random, layout, matrix.shape[1], parent if shared else random
        )
        matrix.copy_(torch.from_numpy(values))
        stored[path] = parts, codes
        tensors |= {f"{path}._weight_{k}": torch.from_numpy(v.copy()) for k, v in parts.items()}
        data = {
            "shape": list(weight.shape),
            "tiers": layout.tiers,
            "row_scales": layout.row_scales,
            "transposed": transposed,
            "rotation": layout.rotation,
            "dtype": {"_type": "torch.dtype", "_data": "float32"},
        }
        records[name] = {"_type": tensor_class, "_data": data, "_tensor_data_names": list(parts)}
    for name, buffer in model.named_buffers():
        if name.endswith("layer_scalar"):
            tensors[name], records[name] = buffer, {"_type": "Tensor"}
    metadata = {name: json.dumps(record) for name, record in records.items()}
    metadata |= {"format": "pt", "tensor_names": json.dumps(list(records))}
    metadata |= {"torchao_ckpt_json": json.dumps(INFO | info)} if info else {}
    save_file(tensors, folder / "model.safetensors", metadata)
    models.edit_config(folder, quantization_config={"quant_method": "torchao"})
    return model, stored


def palettized(folder, family="llama", table="mixing", free=True, engine=False):
    """As release 0.2 laid them out: palettes for groups of rows, and a transform for each."""

    def choose(number, rows, is_table):
        bits = (3, 4, 6, 8)[number % 4]
        tiers = TABLE if is_table else [(rows, bits, 1 if bits == 8 else 4)]
        if engine:
            tiers = [(rows, max(bits, 4), 1 if bits == 8 else 8) for rows, bits, _ in tiers]
        if is_table and table == "mixing":
            return Layout(tiers, "mixing", 1, free, free)
        return Layout(tiers, "columns", (16, 1, 32)[number % 3], is_table and free, free)

    return write_tiered(folder, family, "PaletteTensor", choose)


def light_palettes(folder, family="llama", table="mixing"):
    """One palette for each tier, with row scales, and shared transforms. The engine takes them."""

    def choose(number, rows, is_table):
        if is_table:
            tiers = [(61, 8, 1), (100, 6, 100), (223, 4, 223)]
            return Layout(tiers, table, 1 if table == "mixing" else 32)
        return Layout([(rows, (4, 6)[number % 2], rows)], "columns", 32)

    return write_tiered(folder, family, "PaletteTensor", choose, shared=True)


def blockwise(folder, family="llama", split=True):
    """With `split`, the table and every third matrix are in several tiers."""

    def choose(number, rows, is_table):
        if split and is_table:
            return Layout([(64, 8, 1), (96, 4, 1, 16), (224, 4, 1, 64)], "mixing", ordered=True)
        if split and number % 3 == 1:
            return Layout([(1, 8, 1), (rows - 1, 4, 1, 32)], ordered=True)
        return Layout([(rows, 8, 1) if number % 3 == 2 else (rows, 4, 1, 32)])

    return write_tiered(folder, family, "BlockwiseTensor", choose)


def coarse(folder, family="llama", **info):
    def choose(number, rows, is_table):
        return Layout([(rows, 8, 1)], "mixing" if is_table else None)

    return write_tiered(folder, family, "CoarseInt8Tensor", choose, info=info)
