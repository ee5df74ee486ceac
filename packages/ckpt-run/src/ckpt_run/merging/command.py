"""`merge`: write an adapter and its base as one checkpoint."""

from ckpt_run.format.metadata import COMPUTE_DTYPES
from ckpt_run.merging.inputs import open_adapter, open_base
from ckpt_run.merging.side_files import add_stop_tokens, copy_side_files, require_rows_for_tokens
from ckpt_run.model import facts
from ckpt_run.model.shards import (
    DEFAULT_MAX_SHARD_SIZE,
    require_folder_name,
    with_dtype,
)
from manifest_common import Manifest, Output, UsageError
from manifest_common.artifacts.inputs import one_stdin
from manifest_common.disk.background import in_background
from manifest_common.disk.files import StrPath, write_json
from manifest_common.disk.sizes import parse_size
from manifest_common.errors import require_extra
from manifest_common.model.layout import CONFIG, is_checkpoint_folder


def merge(
    adapter: StrPath,
    output: StrPath,
    *,
    base: StrPath | None = None,
    dtype: str | None = None,
    max_shard_size: int | str = DEFAULT_MAX_SHARD_SIZE,
    revision: str | None = None,
    base_revision: str | None = None,
    force: bool = False,
) -> Manifest:
    """Merge an adapter from peft or mlx-lm into its base model, a few rows at a time.

    The result has the base's type, or float32 if that type would round the update away.
    """
    one_stdin(adapter, base)
    require_folder_name(output)
    if dtype is not None and dtype not in COMPUTE_DTYPES:
        raise UsageError(f"--dtype must be one of {', '.join(COMPUTE_DTYPES)}, not {dtype}")
    shard_bytes = parse_size(str(max_shard_size))
    require_extra("ckpt-run", "run", "merging an adapter", "torch", "transformers")
    lora = open_adapter(adapter, revision)
    model = open_base(lora, base, base_revision)
    inputs = [*model.files, *(lora.source.folder / name for name in lora.files)]
    with Output(
        output, "checkpoint", force=force, inputs=inputs, folder=is_checkpoint_folder
    ) as out:
        described = in_background(lambda: model.describe("base"))
        from ckpt_run.merging.fitting import fit
        from ckpt_run.merging.writing import choose_storage, write_weights

        result = fit(lora, model)
        require_rows_for_tokens(lora, model, facts.vocabulary(result.config))
        storage = choose_storage(result.tensors, model, COMPUTE_DTYPES[dtype] if dtype else None)
        stored = next(name for name, code in COMPUTE_DTYPES.items() if code == storage.code)
        copy_side_files(lora, model, out.staging)
        write_json(out.staging / CONFIG, with_dtype(result.config, stored))
        if result.generates:
            add_stop_tokens(lora, out.staging)
        changed = write_weights(result.tensors, model, storage, out, shard_bytes)
        sources = [described.result(), lora.source.describe("adapter", lora.files)]
        model.require_unchanged()
        lora.as_read.require()
        return out.publish(
            "ckpt-run",
            inputs=sources,
            options={"dtype": dtype, "max_shard_size": shard_bytes},
            libraries=["torch", "transformers"],
            results={
                "changed_tensors": changed,
                "dtype": stored,
                "update_kept": round(storage.kept, 4),
                "untied_head": result.untied,
            },
        )
