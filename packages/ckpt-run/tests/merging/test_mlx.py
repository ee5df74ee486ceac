"""mlx-lm's adapters, against hooks that do to a layer's output what that library's layers do."""

import json

import pytest
import torch
import transformers
from ckpt_models import save_tiny, token_ids
from safetensors.torch import save_file

from ckpt_run import merge
from ckpt_run.running import tensor_files
from manifest_common import ToolError

CAUSAL = transformers.AutoModelForCausalLM
SCALE = 3.0
UP, TABLE = "model.layers.1.mlp.up_proj", "model.embed_tokens"


def save(folder, tensors, kind="lora", name="adapters.safetensors", **settings):
    (folder / "adapter").mkdir(exist_ok=True)
    save_file(tensors, folder / "adapter" / name)
    usual = {"fine_tune_type": kind, "model": str(folder / "base"), "data": "private", "iters": 9}
    usual["lora_parameters"] = None if kind == "full" else {"rank": 4, "scale": SCALE}
    (folder / "adapter/adapter_config.json").write_text(json.dumps(usual | settings))


def adapt(model, path, dora):
    layer = model.get_submodule(path)
    is_table = isinstance(layer, torch.nn.Embedding)
    weight = layer.weight.detach()
    inputs, outputs = weight.shape if is_table else weight.T.shape
    a, b = 0.1 * torch.randn(inputs, 4), 0.1 * torch.randn(4, outputs)
    norms = (weight + SCALE * (a @ b if is_table else b.T @ a.T)).norm(dim=1)
    m = norms * (1 + 0.3 * torch.rand(len(weight)))
    gain = m / norms if dora else torch.ones(len(weight))
    if is_table:
        layer.register_forward_hook(lambda _, x, y: (y + SCALE * a[x[0]] @ b) * gain[x[0], None])
        head = model.lm_head
        if head.weight is layer.weight:
            head.register_forward_hook(lambda _, x, y: (y + SCALE * x[0] @ b.T @ a.T) * gain)
    else:
        layer.register_forward_hook(lambda _, x, y: (y + SCALE * x[0] @ a @ b) * gain)
    return {f"{path}.lora_a": a, f"{path}.lora_b": b} | ({f"{path}.m": m} if dora else {})


def base(folder, family):
    return CAUSAL.from_pretrained(save_tiny(folder / "base", family, torch.float32))


def assert_merges_to(model, folder, adapter="adapter"):
    manifest = merge(folder / adapter, folder / "out")
    got, wanted = (m(token_ids()).logits for m in (CAUSAL.from_pretrained(folder / "out"), model))
    torch.testing.assert_close(got, wanted, atol=2e-4, rtol=1e-4)
    assert not manifest.results["untied_head"]


@pytest.mark.parametrize("kind", ["lora", "dora"])
@pytest.mark.parametrize("family", ["llama", "qwen3"])  # tied and not
def test_layers_and_tables(tmp_path, monkeypatch, family, kind):
    monkeypatch.setattr(tensor_files, "_SLAB_BYTES", 5000)
    model = base(tmp_path, family)
    save(tmp_path, adapt(model, UP, kind == "dora") | adapt(model, TABLE, kind == "dora"), kind)
    assert_merges_to(model, tmp_path)


@pytest.mark.parametrize("family", ["qwen3.5", "qwen3.5-multimodal"])
def test_the_text_model_under_mlxs_name(tmp_path, family):
    model = base(tmp_path, family)
    save(tmp_path, {f"language_model.{key}": t for key, t in adapt(model, UP, False).items()})
    assert_merges_to(model, tmp_path)


def test_an_earlier_step_is_merged_only_if_it_is_named(tmp_path):
    early, last = base(tmp_path, "llama"), base(tmp_path, "llama")
    save(tmp_path, adapt(early, UP, False), name="0000100_adapters.safetensors")
    save(tmp_path, adapt(last, UP, False))
    assert_merges_to(last, tmp_path)
    (tmp_path / "out").rename(tmp_path / "last")
    assert_merges_to(early, tmp_path, "adapter/0000100_adapters.safetensors")


def test_whole_layers(tmp_path):
    model = base(tmp_path, "gemma3")
    trained = {k: t for k, t in model.state_dict().items() if ".layers.1." in k}
    for tensor in trained.values():
        tensor += 0.05 * torch.randn_like(tensor)
    save(tmp_path, trained, "full")
    assert_merges_to(model, tmp_path)


@pytest.mark.parametrize(
    ("family", "key", "settings", "message"),
    [
        ("qwen3.5", "model.norm.weight", {"kind": "full"}, "qwen3_5_text in MLX's layout"),
        ("mixtral", "model.layers.0.mlp.switch_mlp.up_proj.lora_a", {}, "MLX's stacked experts"),
        ("llama", "model.norm.weight", {}, "no part of an mlx-lm LoRA"),
        ("llama", f"{UP}.lora_a", {"kind": "new"}, "fine_tune_type 'new'"),
        ("llama", f"{UP}.lora_a", {"lora_parameters": {"rank": 4}}, "a rank and a scale"),
    ],
)
def test_what_cannot_be_right_is_refused(tmp_path, family, key, settings, message):
    save_tiny(tmp_path / "base", family)
    save(tmp_path, {key: torch.ones(64)}, **settings)
    with pytest.raises(ToolError, match=message):
        merge(tmp_path / "adapter", tmp_path / "out")
