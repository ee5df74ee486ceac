"""The model in transformers, in float32: what a package is checked against."""

from __future__ import annotations

import copy
import gc
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
import transformers

from coreml_export_llm.program.export_plan import Plan
from coreml_export_llm.source.matrices import Floats, Matrix, read_floats
from manifest_common import ToolError
from manifest_common.model.layout import INDEX, WEIGHTS
from manifest_common.terminal import console


def reference_logits(plan: Plan, rows: Iterable[list[int]]) -> list[Floats]:
    """Logits [tokens, vocabulary] of each row. The model is freed before this returns."""
    with _no_progress_bar():
        model = _load(plan)
    with torch.inference_mode():
        logits = [
            model(torch.tensor([row]), use_cache=False).logits[0].numpy()
            for row in console.track(rows, "Running transformers")
        ]
    del model
    gc.collect()
    return logits


@contextmanager
def _no_progress_bar() -> Iterator[None]:
    logging = transformers.utils.logging
    shown = logging.is_progress_bar_enabled()
    logging.disable_progress_bar()
    try:
        yield
    finally:
        if shown:
            logging.enable_progress_bar()


def reference_config(plan: Plan) -> Any:
    """The text model's config as transformers reads it. Raises ``ToolError`` if it will not."""
    arch = plan.arch
    dropped = ("quantization_config", "auto_map", "model_type")
    fields = {key: value for key, value in arch.text_config.items() if key not in dropped}
    fields["tie_word_embeddings"] = plan.tensors.head is plan.tensors.table
    fields["pad_token_id"] = None  # it changes no logit, and some models' is past their table
    alternating = arch.model_type == "mistral" and fields.get("layer_types")
    try:
        return transformers.AutoConfig.for_model(
            "ministral" if alternating else arch.model_type, **copy.deepcopy(fields)
        )
    except Exception as error:  # its validators raise several unrelated types
        raise ToolError(
            f"transformers rejects the config.json of {plan.checkpoint.source.name}, so there is "
            f"no reference; correct it, or pass --no-verify: {error}"
        ) from error


def _load(plan: Plan) -> Any:
    arch, source, config = plan.arch, plan.checkpoint.source, reference_config(plan)
    # Where it can, transformers reads the files itself, so that our reader is checked too.
    direct = (
        arch.text_config.get("model_type") == plan.checkpoint.require_config().get("model_type")
        and source.file is None
        and any((source.folder / name).is_file() for name in (WEIGHTS, INDEX))
        and all(matrix.stored == "float" for matrix in plan.tensors.matrices.values())
    )
    model, report = transformers.MODEL_FOR_CAUSAL_LM_MAPPING[type(config)].from_pretrained(
        source.folder if direct else None,
        config=config,
        state_dict=None if direct else _state_dict(plan),
        dtype=torch.float32,
        attn_implementation="eager" if arch.attention_cap else "sdpa",  # sdpa cannot soft-cap
        output_loading_info=True,
        **({"use_safetensors": True} if direct else {}),
    )
    if missing := sorted(report["missing_keys"]):
        raise ToolError(f"transformers needs the tensor {missing[0]}, which {source.name} lacks")
    return model.eval()


def _state_dict(plan: Plan) -> dict[str, torch.Tensor]:
    """The text model alone, dequantized, under the names of transformers' text-only class."""
    tensors = plan.tensors
    base = "transformer." if plan.arch.model_type == "gpt2" else "model."
    arrays = {name: read_floats(info) for name, info in tensors.arrays.items()}
    arrays |= {f"{m.name}.weight": _whole(m) for m in tensors.matrices.values()}

    def renamed(name: str) -> str:
        is_head = name.endswith("lm_head.weight")
        return "lm_head.weight" if is_head else base + name.removeprefix(tensors.prefix)

    return {renamed(name): torch.from_numpy(array) for name, array in arrays.items()}


def _whole(matrix: Matrix) -> Floats:
    if matrix.stored == "float":
        return read_floats(matrix.data)
    values = np.empty(matrix.shape, np.float32)
    for rows in matrix.spans():
        values[rows] = matrix.floats(rows)
    return values
