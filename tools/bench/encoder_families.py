"""Each encoder family in float16, against transformers called directly.

Two families have their real weights. The others are seeded models, four layers deep, with outliers.
"""

import shutil
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
import transformers
from harness import ENCODER, Bench
from results import Result
from safetensors.torch import save_file

from coreml_run import Model, cosine, run_row
from coreml_w8a8 import convert
from manifest_common.disk.files import write_json
from manifest_common.model.source import locate_model

REAL = {"ModernBERT": "answerdotai/ModernBERT-base", "ALBERT": "albert/albert-base-v2"}
_SIZES = {
    "vocab_size": 30522,
    "hidden_size": 256,
    "intermediate_size": 512,
    "num_attention_heads": 4,
    "num_hidden_layers": 4,
    "initializer_range": 0.05,
}
_DEBERTA = {"relative_attention": True, "pos_att_type": "p2c|c2p", "position_biased_input": False}
_DEBERTA |= {"position_buckets": 32, "share_att_key": True, "norm_rel_ebd": "layer_norm"}
_DECODER = {"head_dim": 64, "num_key_value_heads": 2}
SEEDED: dict[str, tuple[str, dict[str, Any]]] = {
    "CamemBERT": ("camembert", {}),
    "DeBERTa-v2": ("deberta-v2", _DEBERTA | {"conv_kernel_size": 3, "conv_act": "gelu"}),
    "DeBERTa-v3": ("deberta-v2", _DEBERTA),
    "ELECTRA": ("electra", {"embedding_size": 128}),
    "NomicBERT": ("nomic_bert", {}),
    "EmbeddingGemma": (
        "gemma3_text",
        _DECODER | {"use_bidirectional_attention": True, "sliding_window": 32},
    ),
    "Qwen3-Embedding": ("qwen3", _DECODER),
}


@torch.no_grad()
def families(bench: Bench) -> Iterator[Result]:
    queries = bench.banking_queries("test")[::32]
    texts = [*queries, " ".join(queries)]  # the last passes every local window
    least = {}
    for name in (*REAL, *SEEDED):
        folder, head = REAL.get(name), torch.nn.Identity()
        if folder is None:
            folder, head = _seeded(bench, name)
        package = bench.work / f"family-{name}.mlpackage"
        convert(folder, package, task="embed", seq_len=[32, 160], verify=False, force=True)
        model, ours = transformers.AutoModel.from_pretrained(folder).float(), Model(package)
        tokenizer = transformers.AutoTokenizer.from_pretrained(REAL.get(name, ENCODER))
        values = []
        for ids in tokenizer(texts, truncation=True, max_length=160)["input_ids"]:
            states = model(torch.tensor([ids]))[0][0]
            expected = head(states[-1] if name == "Qwen3-Embedding" else states.mean(0))
            values.append(float(cosine(expected.numpy(), run_row(ours, ids))))
        least[name] = np.min(values)
    for name in REAL:
        yield Result(f"{name} in float16: least cosine", least[name], at_least=0.9995)
    name = f"The worst of {len(SEEDED)} seeded models"
    yield Result(name, np.min([least[family] for family in SEEDED]), at_least=0.9995)


def _seeded(bench: Bench, name: str) -> tuple[Any, Any]:
    """A sentence-transformers folder, and what its modules do after pooling."""
    folder, (kind, settings) = bench.work / f"family-{name}", SEEDED[name]
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(kind, **_SIZES | settings)
    model = transformers.AutoModel.from_config(config)
    for key, values in model.named_parameters():
        if values.ndim == 1:
            values += torch.randn_like(values) * 0.2
            values[5] *= 3 if key.endswith("weight") else 1
    model.save_pretrained(folder)
    shutil.copy(locate_model(ENCODER).folder / "tokenizer.json", folder)

    pooling = {"pooling_mode": "lasttoken" if kind == "qwen3" else "mean"}
    modules: list[tuple[str, dict[str, Any]]] = [("Pooling", pooling)]
    head = torch.nn.Sequential()
    for rows, columns in ((1024, 256), (256, 1024)) if kind == "gemma3_text" else ():
        head.append(torch.nn.Linear(columns, rows, bias=False))
        modules.append(("Dense", {"activation_function": "torch.nn.Identity", "bias": False}))
    listed = [{"type": "sentence_transformers.models.Transformer", "path": ""}]
    for index, (module, own) in enumerate(modules, 1):
        (place := folder / f"{index}_{module}").mkdir()
        write_json(place / "config.json", own)
        if module == "Dense":
            save_file({"linear.weight": head[index - 2].weight}, place / "model.safetensors")
        listed.append({"type": f"sentence_transformers.models.{module}", "path": place.name})
    write_json(folder / "modules.json", listed)
    return folder, head
