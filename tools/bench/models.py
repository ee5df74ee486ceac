"""Synthetic models for the benchmarks, and KL by transformers and PyTorch alone."""

import json
import math
import shutil
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from harness import LM
from transformers import AutoModelForCausalLM

from manifest_common.model.source import locate_model


def load_lm(model: object = LM) -> Any:
    return AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32)


def transformers_logits(model: object) -> Callable[[list[int]], Any]:
    """A function from a row to its float32 logits. `model` is a name, or is already loaded."""
    loaded = model if callable(model) else load_lm(model)
    return torch.no_grad()(lambda row: loaded(torch.tensor([row]), use_cache=False).logits[0])


def plain_kl(
    reference: Callable[[list[int]], Any],
    candidate: Callable[[list[int]], Any],
    rows: Sequence[list[int]],
) -> float:
    each = []
    for row in rows:
        p, q = (
            torch.as_tensor(side(row)).float().log_softmax(-1) for side in (reference, candidate)
        )
        each.append((p.exp() * (p - q)).sum(-1))
    return float(torch.cat(each).mean())


def write_large_model(
    folder: Path, hidden: int, mlp: int, layers: int, vocab: int, kv: int, tied: bool = True
) -> Path:
    """A Llama in bfloat16 with SmolLM2's tokenizer: one block of noise, repeated."""
    shapes = {"model.embed_tokens": (vocab, hidden), "model.norm": (hidden,)}
    shapes |= {} if tied else {"lm_head": (vocab, hidden)}
    layer = {
        "input_layernorm": (hidden,),
        "post_attention_layernorm": (hidden,),
        **dict.fromkeys(("self_attn.q_proj", "self_attn.o_proj"), (hidden, hidden)),
        **dict.fromkeys(("self_attn.k_proj", "self_attn.v_proj"), (kv, hidden)),
        **dict.fromkeys(("mlp.gate_proj", "mlp.up_proj"), (mlp, hidden)),
        "mlp.down_proj": (hidden, mlp),
    }
    shapes |= {f"model.layers.{i}.{k}": s for i in range(layers) for k, s in layer.items()}
    header, end = {}, 0
    for name, shape in shapes.items():
        span = [end, end := end + 2 * math.prod(shape)]
        header[f"{name}.weight"] = {"dtype": "BF16", "shape": shape, "data_offsets": span}
    noise = np.random.default_rng(0).normal(0, 0.02, 1_000_003).astype(np.float32)
    block = (noise.view(np.uint32) >> 16).astype(np.uint16).tobytes()
    folder.mkdir(exist_ok=True)
    with (folder / "model.safetensors").open("wb") as file:
        text = json.dumps(header).encode()
        file.write(len(text).to_bytes(8, "little") + text)
        for start in range(0, end, len(block)):
            file.write(block[: end - start])
    source = locate_model(LM).folder
    config = json.loads((source / "config.json").read_text())
    config |= {"hidden_size": hidden, "intermediate_size": mlp, "num_hidden_layers": layers}
    config |= {"num_attention_heads": 32, "num_key_value_heads": 32 * kv // hidden}
    config |= {"head_dim": hidden // 32, "vocab_size": vocab, "tie_word_embeddings": tied}
    (folder / "config.json").write_text(json.dumps(config))
    for name in ("tokenizer.json", "tokenizer_config.json"):
        shutil.copyfile(source / name, folder / name)
    return folder
