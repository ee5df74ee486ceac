"""The `dequantize` command: write a quantized checkpoint's values as a plain one."""

from ckpt_run.asking.flags import takes
from ckpt_run.format.metadata import COMPUTE_DTYPES
from ckpt_run.format.records import contents_of
from ckpt_run.model.opening import open_model
from ckpt_run.model.shards import (
    copy_files,
    plan_shards,
    require_folder_name,
    with_dtype,
)
from ckpt_run.resources import Needs
from ckpt_run.step import Step
from manifest_common import Manifest, ToolError
from manifest_common.disk.files import write_json
from manifest_common.disk.sizes import parse_size
from manifest_common.model.headers import TensorSpec
from manifest_common.model.layout import CONFIG
from manifest_common.terminal import console
from torchao_ckpt.commands.options import Dequantize
from torchao_ckpt.selection.layers import natural_order


@takes(Dequantize)
def dequantize_checkpoint(asked: Dequantize) -> Manifest:
    """Write a plain checkpoint, in the compute dtype or in `dtype`, tensor by tensor."""
    require_folder_name(asked.output)
    dtype, shard_bytes = asked.dtype, parse_size(str(asked.max_shard_size))
    checkpoint = open_model(asked.model, asked.revision)
    contents = contents_of(checkpoint)
    with Step(asked, checkpoint) as step:
        step.read_checkpoint()
        import torch

        from ckpt_run.running.tensor_files import (
            DTYPE_CODES,
            DTYPES,
            TensorWriter,
            read_tensor,
            slabs,
        )
        from torchao_ckpt.numerics.devices import find_dtype
        from torchao_ckpt.streaming.restoring import restored_rows

        compute = COMPUTE_DTYPES.get(contents.info.compute_dtype)
        casts = {compute: DTYPE_CODES[find_dtype(dtype)]} if dtype else {}
        config = checkpoint.config or {}
        # transformers ties weights by its config. Any other model needs every name stored.
        origins = {name: name for name in (*contents.quantized, *contents.plain)}
        origins |= {} if "model_type" in config else contents.tied
        specs = []
        for name in sorted(origins, key=natural_order):
            if weight := contents.quantized.get(origins[name]):
                code, shape = COMPUTE_DTYPES[weight.dtype], weight.shape
            else:
                stored = checkpoint.tensors[origins[name]]
                code, shape = stored.dtype, stored.shape
            specs.append(TensorSpec(name, casts.get(code, code), shape))
        size = sum(spec.nbytes for spec in specs)
        Needs(size).require(step.path)

        copy_files(checkpoint.source, checkpoint.source.side_files(), step.staging)
        if "quantization_config" in config:
            config = {key: value for key, value in config.items() if key != "quantization_config"}
            write_json(
                step.staging / CONFIG, with_dtype(config, find_dtype(dtype)) if dtype else config
            )
        shards = plan_shards(([spec] for spec in specs), shard_bytes)
        writer = TensorWriter(step.staging, shards, {"format": "pt"} | contents.metadata)
        for spec in console.track(specs, "Dequantizing"):
            if weight := contents.quantized.get(origins[spec.name]):
                rows = restored_rows(checkpoint, weight, torch.device("cpu"))
                pieces = (values for _, chunks in rows for values in chunks)
            else:
                stored = checkpoint.tensors[origins[spec.name]]
                pieces = (read_tensor(stored, slab) for slab in slabs(stored))
            for piece in pieces:
                values = piece.to(DTYPES[spec.dtype])
                if values.dtype == torch.float16 and (values.isinf() & piece.isfinite()).any():
                    raise ToolError(f"{spec.name} overflows float16; use --dtype bfloat16")
                writer.append(spec.name, values)
        writer.finish()
        step.libraries.add("torch")
        step.results |= {
            "dequantized": contents.info.to_dict(),
            "bytes": size,
            "shards": len(shards),
        }
        return step.finish({"dtype": dtype, "max_shard_size": shard_bytes})
