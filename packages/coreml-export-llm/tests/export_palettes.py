"""Palette checkpoints, written here as docs/formats.md specifies them."""

import json

import export_models as models
import numpy as np
import torch
from safetensors.torch import save_file
from transformers.pytorch_utils import Conv1D

TABLE = [(64, 8, 1), (96, 6, 32), (128, 4, 16), (96, 3, 8)]


def palette_weight(random, tiers, width, table, free, rotation):
    """The stored parts, each tier's indices, and the matrix that they stand for."""
    parts, indices, rows = {}, [], []
    for number, (count, bits, group) in enumerate(tiers):
        end, scale = number or "", random.uniform(1, 2, count).astype(np.float16)
        if bits == 8:
            values = parts[f"qdata{end}"] = random.integers(-127, 128, (count, width), np.int8)
            scale = scale / np.float16(512)
            indices.append(values)
        else:
            places = random.integers(0, 2**bits, (count, width), np.uint8)
            palette = random.normal(0, 0.12, (count // group, 2**bits)).astype(np.float16)
            stream = places[..., None] >> np.arange(bits) & 1
            parts[f"qdata{end}"] = np.packbits(stream.reshape(count, -1), 1, "little")
            parts[f"palette{end}"] = palette
            values = np.take_along_axis(palette.repeat(group, 0), places, 1)
            indices.append(places)
        if bits == 8 or free:
            parts[f"scale{end}"] = scale
            values = values * scale[:, None].astype(np.float32)
        rows.append(values.astype(np.float32))
    matrix = np.concatenate(rows)
    if table == "mixing":
        parts["mixing"] = random.normal(0, width**-0.5, (width, width)).astype(np.float16)
        matrix = matrix @ parts["mixing"].astype(np.float32)
    else:
        parts["columns"] = random.uniform(0.3, 1, width).astype(np.float16)
        turn = np.ones((1, 1))
        while len(turn) < rotation:
            turn = np.kron([[1, 1], [1, -1]], turn) / 2**0.5
        matrix = matrix @ np.kron(np.eye(width // rotation), turn) * parts["columns"]
    if table and free:
        parts["order"] = random.permutation(len(matrix)).astype(np.int32)
        matrix = matrix[parts["order"]]
    return parts, indices, matrix


@torch.no_grad()
def palettized(folder, family="llama", table="mixing", free=True, engine=False):
    """The model with the values of the checkpoint written, and each module's parts and indices."""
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
        matrix, bits = weight.T if transposed else weight, (3, 4, 6, 8)[len(stored) % 4]
        tiers = TABLE if is_table else [(len(matrix), bits, 1 if bits == 8 else 4)]
        if engine:
            tiers = [(rows, max(bits, 4), 1 if bits == 8 else 8) for rows, bits, _ in tiers]
        mixed = is_table and table == "mixing"
        rotation = 1 if mixed else (16, 1, 32)[len(stored) % 3]
        parts, indices, values = palette_weight(
            random, tiers, matrix.shape[1], is_table and table, free, rotation
        )
        matrix.copy_(torch.from_numpy(values))
        stored[path] = parts, indices
        tensors |= {f"{path}._weight_{k}": torch.from_numpy(v) for k, v in parts.items()}
        data = {
            "shape": list(weight.shape),
            "tiers": tiers,
            "row_scales": free,
            "transposed": transposed,
            "rotation": rotation,
            "dtype": {"_type": "torch.dtype", "_data": "float32"},
        }
        records[name] = {"_type": "PaletteTensor", "_data": data, "_tensor_data_names": list(parts)}
    for name, buffer in model.named_buffers():
        if name.endswith("layer_scalar"):
            tensors[name], records[name] = buffer, {"_type": "Tensor"}
    metadata = {name: json.dumps(record) for name, record in records.items()}
    metadata |= {"format": "pt", "tensor_names": json.dumps(list(records))}
    save_file(tensors, folder / "model.safetensors", metadata)
    models.edit_config(folder, quantization_config={"quant_method": "torchao"})
    return model, stored
