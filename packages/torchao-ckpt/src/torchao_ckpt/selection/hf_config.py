"""What config.json must say for `from_pretrained` to load a quantized checkpoint, or refuse it."""

from collections.abc import Collection, Sequence
from typing import Any

from ckpt_run.format.errors import SelectionError
from ckpt_run.format.schemes import PORTABLE_TENSOR, TIERED, Scheme
from torchao_ckpt.numerics import backend
from torchao_ckpt.selection.layers import Layer, Role, module_of

# torchao raises on a class that it does not know, and quotes the name. An unknown `quant_method`
# would only draw a warning from transformers, and a model with random weights.
_OUR_CONFIG = "{}Config (load this checkpoint with torchao_ckpt.load)"


def quantization_config(
    scheme: Scheme, layers: Sequence[Layer], quantized: Collection[str]
) -> dict[str, Any]:
    if scheme.tensor_class in (PORTABLE_TENSOR, *TIERED):
        name = _OUR_CONFIG.format(scheme.tensor_class.removesuffix("Tensor"))
        data = {"group_size": scheme.group_size} if scheme.group_size else {}
        config = {"_type": name, "_version": 1, "_data": data}
    else:
        config = backend.encode_config(scheme)
        _refuse_computed_buffers([layer for layer in layers if layer.name in quantized])
    plain = [
        module_of(name)
        for layer in layers
        if layer.name not in quantized and layer.role is not Role.OTHER
        for name in (layer.name, *layer.tied)
    ]
    tables = any(layer.role is Role.TABLE and layer.name in quantized for layer in layers)
    return {
        "quant_method": "torchao",
        "quant_type": {"default": config},
        "modules_to_not_convert": plain,
        "include_input_output_embeddings": tables,
        "untie_embedding_weights": False,
    }


def _refuse_computed_buffers(layers: Sequence[Layer]) -> None:
    """transformers marks a quantized module as initialised, and never fills in its buffers."""
    for layer in layers:
        if layer.computed:
            fix = "leave out --embeddings" if layer.role is Role.TABLE else "--exclude it"
            raise SelectionError(
                f"with {layer.name} quantized, from_pretrained would leave {layer.computed[0]} "
                f"unset and give wrong outputs; {fix}, or use portable int4"
            )
