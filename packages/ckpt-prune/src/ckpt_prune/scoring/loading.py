"""Load a checkpoint with transformers, from safetensors and built-in model code only."""

import re
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import torch
import transformers

from ckpt_prune.scoring.stack import Stack
from ckpt_prune.structure.anatomy import Anatomy
from manifest_common.disk.files import write_json
from manifest_common.errors import ToolError, UsageError
from manifest_common.model.layout import CONFIG, WEIGHTS
from manifest_common.model.shards import write_index
from manifest_common.terminal.devices import require_device

DTYPES = {"float32": torch.float32, "bfloat16": torch.bfloat16}
# AutoModel builds a pooler that checkpoints with another head never had. Scoring does not use it.
_UNUSED = re.compile(r"(^|\.)pooler\.")


def load_stack(anatomy: Anatomy, device: str, dtype: str) -> Stack:
    """Load the model, refusing one that transformers would fill in with random weights."""
    target = torch.device(require_device(device, torch))
    if dtype not in DTYPES:
        raise UsageError(f"--dtype must be one of {', '.join(DTYPES)}, not {dtype!r}")
    name, kind = anatomy.checkpoint.source.name, anatomy.config.get("model_type")
    if kind not in transformers.CONFIG_MAPPING:
        raise ToolError(
            f"{name}: transformers has no built-in {kind} model, and a checkpoint's own code is "
            "never run; cut by position with --layers or --drop-layers"
        )
    loader = transformers.AutoModel
    if anatomy.is_generative:
        multimodal = "vision_config" in anatomy.config
        auto = "AutoModelForImageTextToText" if multimodal else "AutoModelForCausalLM"
        loader = getattr(transformers, auto)
    with tempfile.TemporaryDirectory() as folder, _without_progress_bar():
        _link_validated_files(anatomy, Path(folder))
        model, report = loader.from_pretrained(
            folder,
            dtype=DTYPES[dtype],
            use_safetensors=True,
            trust_remote_code=False,
            output_loading_info=True,
        )
    if missing := sorted(key for key in report["missing_keys"] if not _UNUSED.search(key)):
        raise ToolError(f"{name}: {type(model).__name__} needs {missing[0]}, which is missing")
    model = model.to(target).eval().requires_grad_(False)
    return Stack(model, anatomy.depth, anatomy.is_generative)


@contextmanager
def _without_progress_bar() -> Iterator[None]:
    previous = transformers.logging.set_tqdm_hook(
        lambda bar, args, settings: bar(*args, **(settings | {"disable": True}))
    )
    try:
        yield
    finally:
        transformers.logging.set_tqdm_hook(previous)


def _link_validated_files(anatomy: Anatomy, folder: Path) -> None:
    """Show transformers exactly the weights that were opened, under the names that it expects.

    Given the model's own folder, it would prefer another file there, or apply an adapter.
    """
    headers = anatomy.checkpoint.headers
    names = (
        [f"part-{i}.safetensors" for i in range(len(headers))] if len(headers) > 1 else [WEIGHTS]
    )
    for name, original in zip(names, headers, strict=True):
        (folder / name).symlink_to((anatomy.checkpoint.source.folder / original).resolve())
    tensors = (list(header.tensors.values()) for header in headers.values())
    write_index(folder, dict(zip(names, tensors, strict=True)))
    # These would have it read another file, or fetch an attention kernel from the Hub.
    steering = ("transformers_weights", "attn_implementation", "experts_implementation")
    write_json(
        folder / CONFIG, {k: v for k, v in anatomy.config.items() if not k.endswith(steering)}
    )
