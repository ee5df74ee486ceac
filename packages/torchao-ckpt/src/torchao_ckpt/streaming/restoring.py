"""Read the values of a stored quantized checkpoint."""

from collections.abc import Iterator

import torch
from torch import Tensor

from ckpt_run.format.records import QuantizedWeight
from ckpt_run.rounding.int4 import row_chunks
from ckpt_run.running.tensor_files import read_parts, slabs
from ckpt_run.weights import tiered_values
from manifest_common import Checkpoint
from manifest_common.model.headers import TensorSpec
from torchao_ckpt.numerics import backend


def restored_rows(
    checkpoint: Checkpoint, weight: QuantizedWeight, device: torch.device
) -> Iterator[tuple[slice, Iterator[Tensor]]]:
    """A weight's float32 values: for each slab of rows, the small chunks that make it up."""
    if weight.tiered:
        stored, transposed = tiered_values(checkpoint, weight), weight.tiered.transposed
        spans = [slice(None)] if transposed else stored.spans()
        for rows in spans:
            values = torch.from_numpy(stored.floats(rows)).to(device)
            yield rows, iter([values.T.contiguous() if transposed else values])
        return
    infos = {part: checkpoint.tensors[name] for part, name in weight.parts.items()}
    if weight.scheme.tile_packed:
        values = backend.restore_tile_packed(read_parts(infos, slice(None)), weight, device)
        yield slice(None), iter([values.to(device)])
        return
    for slab in slabs(TensorSpec(weight.name, "BF16", weight.shape)):
        parts = {part: tensor.to(device) for part, tensor in read_parts(infos, slab).items()}
        chunks = row_chunks(parts["qdata"])
        yield slab, (backend.restore(parts, weight.scheme, rows) for rows in chunks)
