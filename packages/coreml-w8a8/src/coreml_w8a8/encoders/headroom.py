"""Find the layers whose values float16 could not hold, and how far to scale them down.

A norm gives the same result for a scaled input, so this changes nothing else.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch

from ckpt_run.running.batches import group_rows, model_inputs
from ckpt_run.running.loading import StreamedModel
from coreml_export_llm.network.rescaling import ENGINE_LIMIT, ENGINE_ROOM
from coreml_export_llm.source.tensors import FP16_MAX
from coreml_w8a8.encoders.families import Family
from manifest_common import Row, ToolError
from manifest_common.terminal import console

_LEAST = 2.0**-14


@torch.no_grad()
def measure_scales(
    streamed: StreamedModel,
    family: Family,
    layers: Iterable[Any],
    rows: Sequence[Row],
    engine: bool,
) -> dict[Any, float]:
    """For each layer, the power of two at which its residual stream and its branches are held."""
    peaks: dict[Any, float] = defaultdict(float)

    def note(layer: Any, _: object, inputs: tuple[Any, ...], output: Any) -> None:
        result = output[0] if isinstance(output, tuple) else output
        for value in (*inputs[:1], result):
            peaks[layer] = max(peaks[layer], float(value.abs().nan_to_num(0, 0).max()))

    def require_fits(path: str, _: object, __: object, output: torch.Tensor) -> None:
        if (peak := float(output.abs().max())) > FP16_MAX:
            raise ToolError(
                f"{path} computes {peak:.3g} where no norm follows to undo a rescaling, and "
                "float16 ends at 65,504, so this model cannot be converted"
            )
        if engine and peak > ENGINE_LIMIT:
            raise ToolError(
                f"{path} computes {peak:.3g} where no norm follows to undo a rescaling, and the "
                f"Neural Engine's products are reported to end at {ENGINE_LIMIT:,.0f}; "
                "use --target gpu"
            )

    with ExitStack() as hooks:
        for layer in set(layers):
            for path in ("", family.attention_out, family.mlp_out):
                hook = layer.get_submodule(path).register_forward_hook(partial(note, layer))
                hooks.enter_context(hook)
            for path in (*family.qkv, *family.mlp_in):
                hook = layer.get_submodule(path).register_forward_hook(partial(require_fits, path))
                hooks.enter_context(hook)
        for group in console.track(group_rows(rows), "Measuring activations"):
            streamed.body(**model_inputs(rows, group, streamed.model))
    # The wider margin, since padding is not measured and W8A8 is for the Neural Engine.
    return {layer: max(ENGINE_ROOM.fit(peak), _LEAST) for layer, peak in peaks.items()}
