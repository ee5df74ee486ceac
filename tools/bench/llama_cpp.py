"""A Llama checkpoint through llama.cpp's quantizer, and back into transformers to be measured."""

import json
import re
from pathlib import Path
from typing import Any

from harness import Bench, measure
from models import load_lm

_NAMES = {
    "model.embed_tokens": "token_embd", "model.norm": "output_norm", "lm_head": "output",
    "input_layernorm": "attn_norm", "post_attention_layernorm": "ffn_norm",
    "self_attn.q_proj": "attn_q", "self_attn.k_proj": "attn_k", "self_attn.v_proj": "attn_v",
    "self_attn.o_proj": "attn_output",
    "mlp.gate_proj": "ffn_gate", "mlp.up_proj": "ffn_up", "mlp.down_proj": "ffn_down",
}  # fmt: skip


def _gguf_name(name: str) -> str:
    layer, module = re.fullmatch(r"(?:model\.layers\.(\d+)\.)?(.+)\.weight", name).groups()
    return f"{f'blk.{layer}.' if layer else ''}{_NAMES[module]}.weight"


def _row_order(name: str, rows: int, head: int) -> Any:
    """llama.cpp rotates neighbouring rows of a head, and transformers its two halves."""
    import torch

    order = torch.arange(rows)
    return order.view(-1, 2, head // 2).mT.flatten() if re.search("[qk]_proj", name) else order


def _write_gguf(model: Any, folder: Path, path: Path) -> None:
    import gguf

    config, writer = model.config, gguf.GGUFWriter(path, "llama")
    writer.add_block_count(config.num_hidden_layers)
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_rope_freq_base(config.rope_parameters["rope_theta"])
    bpe = json.loads((folder / "tokenizer.json").read_text("utf-8"))["model"]
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list(sorted(bpe["vocab"], key=bpe["vocab"].get))
    writer.add_token_merges([m if isinstance(m, str) else " ".join(m) for m in bpe["merges"]])
    for name, weight in model.named_parameters():
        rows = weight.detach()[_row_order(name, len(weight), config.head_dim)]
        writer.add_tensor(_gguf_name(name), rows.numpy())
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def quantized(bench: Bench, folder: Path, kind: str) -> tuple[Any, int]:
    """SmolLM2 with the values of a GGUF of this kind, and that file's size.

    Its importance matrix is from WikiText's `valid`. Activations stay in float32, which llama.cpp
    would round too.
    """
    import gguf
    import torch

    model = load_lm(folder)
    plain, matrix, small = (bench.work / f"{name}.gguf" for name in ("plain", "imatrix", kind))
    if not matrix.exists():
        _write_gguf(model, folder, plain)
        text = bench.file("wikitext2-raw-valid.txt")
        measure(["llama-imatrix", "-m", plain, "-f", text, "--chunks", 16, "-t", 1, "-o", matrix])
    measure(["llama-quantize", "--imatrix", matrix, plain, small, kind, 1])  # one thread
    stored = {tensor.name: tensor for tensor in gguf.GGUFReader(small).tensors}
    for name, weight in model.named_parameters():
        tensor = stored[_gguf_name(name)]
        values = torch.tensor(gguf.quants.dequantize(tensor.data, tensor.tensor_type))
        weight.data[_row_order(name, len(weight), model.config.head_dim)] = values
    return model, small.stat().st_size
