"""`merge`: write an adapter and its base as one checkpoint."""

from ckpt_run.asking.flags import takes
from ckpt_run.format.metadata import COMPUTE_DTYPES
from ckpt_run.merging.inputs import open_adapter, open_base, require_unmerged
from ckpt_run.merging.side_files import add_stop_tokens, copy_side_files, require_rows_for_tokens
from ckpt_run.model import facts
from ckpt_run.model.shards import require_folder_name, with_dtype
from ckpt_run.options import Merge
from ckpt_run.step import Step
from manifest_common import Manifest
from manifest_common.disk.files import write_json
from manifest_common.disk.sizes import parse_size
from manifest_common.errors import require_extra
from manifest_common.model.layout import CONFIG


@takes(Merge)
def merge(asked: Merge) -> Manifest:
    """Merge an adapter from peft or mlx-lm into its base model, a few rows at a time.

    The result has the base's type, or float32 if that type would round the update away.
    """
    require_folder_name(asked.output)
    dtype, shard_bytes = asked.dtype, parse_size(str(asked.max_shard_size))
    require_extra("ckpt-run", "run", "merging an adapter", "torch", "transformers")
    lora = open_adapter(asked.adapter, asked.revision)
    base = open_base(lora, asked.base, asked.base_revision)
    adapter_files = [lora.source.folder / name for name in lora.files]
    with Step(asked, base, role="base", reads=adapter_files) as step:
        model = step.read_checkpoint()
        from ckpt_run.merging.fitting import fit
        from ckpt_run.merging.writing import choose_storage, write_weights

        result = fit(lora, model)
        adapter = lora.source.describe("adapter", lora.files)
        require_unmerged(adapter, step.source, model.source.name)
        step.other_inputs.append(adapter)
        require_rows_for_tokens(lora, model, facts.vocabulary(result.config))
        storage = choose_storage(result.tensors, model, COMPUTE_DTYPES[dtype] if dtype else None)
        stored = next(name for name, code in COMPUTE_DTYPES.items() if code == storage.code)
        copy_side_files(lora, model, step.staging)
        write_json(step.staging / CONFIG, with_dtype(result.config, stored))
        if result.generates:
            add_stop_tokens(lora, step.staging)
        changed = write_weights(result.tensors, model, storage, step, shard_bytes)
        lora.as_read.require()
        step.libraries |= {"torch", "transformers"}
        step.results |= {
            "changed_tensors": changed,
            "dtype": stored,
            "update_kept": round(storage.kept, 4),
            "untied_head": result.untied,
        }
        return step.finish({"dtype": dtype, "max_shard_size": shard_bytes})
