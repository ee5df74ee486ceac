"""The tensors that have a row for each token."""

import re
from collections.abc import Iterator, Mapping
from typing import Any

from ckpt_prune.structure import quantized
from ckpt_prune.structure.anatomy import TOWER
from ckpt_run.model import facts
from ckpt_run.model.foreign import require_layout
from manifest_common.errors import ToolError
from manifest_common.model.checkpoint import Checkpoint

_TABLE = re.compile(
    r"(?:^|\.)(?:embed_tokens(?:_per_layer)?|wte|embed_in|(?:word|tok)_embeddings?|embeddings?"
    r"|lm_head(?:\.decoder)?|embed_out|predictions(?:\.decoder)?|decoder|vocab_projector"
    r"|generator_lm_head|lm_predictions\.lm_head(?:\.decoder)?|shared_head\.head|head|output)"
    r"\.(?:weight|bias)$"
)
_INSIDE_A_LAYER = re.compile(r"\.[0-9]+\.(?!embed_tokens|shared_head)")
# sentence-transformers' modules that take no notice of the vocabulary, or name its ids in a config.
_MODULES = (
    "Transformer", "Pooling", "Dense", "Normalize", "LayerNorm", "Dropout", "WeightedLayerPooling",
    "LogitScore",
)  # fmt: skip


def require_cuttable(checkpoint: Checkpoint) -> int:
    """Refuse a model whose vocabulary cannot be cut. Returns the rows of its token table."""
    source, config = checkpoint.source, checkpoint.require_config()
    source.refuse_pickles()
    if method := quantized.method(checkpoint):
        raise ToolError(
            f"{source.name} is quantized with {method}; cut the vocabulary of the unquantized "
            "model, then quantize it"
        )
    require_layout(checkpoint, towers=True)
    if config.get("is_encoder_decoder"):
        raise ToolError(
            f"{source.name} is an encoder-decoder model; only decoder-only and encoder-only "
            "models can be cut"
        )
    if not (size := facts.vocabulary(config)):
        raise ToolError(f"config.json of {source.name} does not state vocab_size")
    for module in source.modules:
        if (kind := module["type"].rpartition(".")[2]) not in _MODULES:
            raise ToolError(f"{source.name} has a {kind} module, which may depend on token ids")
    for name in source.heads():
        tensors = source.header(name).tensors.values() if name.endswith(".safetensors") else ()
        if any(size in tensor.shape for tensor in tensors):
            raise ToolError(
                f"{source.name}: {name} has values for each token, which would go stale; "
                "move it out of the folder to go without it"
            )
    return size


def find_tables(checkpoint: Checkpoint, size: int) -> set[str]:
    """Found by name, since another width may equal the vocabulary's by chance."""
    config, model = checkpoint.require_config(), checkpoint.source.name
    per_layer = facts.size_of(facts.text_sizes(config), "vocab_size_per_layer_input")
    by_chance = size in _other_widths(config)
    tables = set()
    for name, tensor in checkpoint.tensors.items():
        if TOWER.search(name):
            continue
        rows = per_layer if "embed_tokens_per_layer" in name and per_layer else size
        inside = _INSIDE_A_LAYER.search(name)
        is_layer_weight = inside and tensor.dtype.startswith(("BF", "F"))
        if _TABLE.search(name) and not inside and tensor.shape[:1] == (rows,):
            tables.add(name)
        elif size in tensor.shape and not (by_chance or is_layer_weight):
            raise ToolError(
                f"{model}: {name} seems to have values for each token, and ckpt-prune has no rule "
                "for it"
            )
    if not any(len(checkpoint.tensors[name].shape) == 2 for name in tables):
        raise ToolError(f"{model} has no token table with the {size:,} rows of its vocab_size")
    return tables


def _other_widths(config: Mapping[str, Any]) -> Iterator[object]:
    for key, value in config.items():
        if isinstance(value, dict):
            yield from _other_widths(value)
        elif "vocab" not in key and "token" not in key:
            yield value
