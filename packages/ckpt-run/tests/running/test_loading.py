"""A streamed model and its stack of layers, against `from_pretrained`."""

import json
import re

import pytest
import torch
import transformers
from ckpt_models import FAMILIES, save_tiny, tiny, token_ids
from safetensors.torch import load_file, save_file

from ckpt_run.running.heads import token_logits
from ckpt_run.running.loading import StreamedModel
from ckpt_run.running.stack import NotAStack, Stack
from manifest_common import ToolError, open_checkpoint

pytestmark = pytest.mark.usefixtures("no_grad")


@pytest.fixture
def no_grad():
    with torch.no_grad():
        yield


def whole(folder, family):
    return getattr(transformers, FAMILIES[family][0]).from_pretrained(folder, dtype=torch.float32)


def edit(folder, change):
    tensors = load_file(folder / "model.safetensors")
    change(tensors)
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})


@pytest.mark.parametrize("family", sorted(FAMILIES.keys() - {"t5"}))
def test_streaming_changes_no_output(family, tmp_path, monkeypatch):
    monkeypatch.setattr("ckpt_run.running.loading._SLAB_VALUES", 64 * 40)
    monkeypatch.setattr("ckpt_run.running.loading._GATHERED_ROWS", 5)
    folder, ids = save_tiny(tmp_path, family, shard="50KB"), token_ids(3, 12)
    model = whole(folder, family)
    model.set_attn_implementation("eager")
    expected = model(ids, use_cache=False)[0]
    streamed = StreamedModel(open_checkpoint(folder), keep=False)
    torch.testing.assert_close(streamed.model(ids, use_cache=False)[0], expected, atol=1e-4, rtol=0)

    stack = Stack(streamed)
    batch = stack.record({"input_ids": ids})
    found = stack.finish(batch, stack.run(batch, batch.embedded, range(len(stack.paths))))
    if family != "bert":
        found = token_logits(streamed, found.flatten(0, 1)).view_as(expected)
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=0)

    streamed.release()
    held = [name for name, p in streamed.model.named_parameters() if p.ndim > 1 and p.stride(0)]
    assert [
        name for name in held if not re.search("pooler|position|type|wpe|model_proj", name)
    ] == []


@pytest.mark.parametrize("keep", [True, False])
def test_a_replaced_weight_lasts_as_long_as_asked(keep, tmp_path):
    streamed = StreamedModel(open_checkpoint(save_tiny(tmp_path)), keep=keep)
    model, ids, name = whole(tmp_path, "llama"), token_ids(), "model.layers.0.mlp.up_proj.weight"
    before = model(ids).logits
    torch.testing.assert_close(streamed.model(ids).logits, before)
    with streamed.replacing({name: model.get_parameter(name).mul_(-2)}):
        torch.testing.assert_close(streamed.model(ids).logits, model(ids).logits)
    torch.testing.assert_close(streamed.model(ids).logits, before)


@pytest.mark.parametrize("stored", [["lm_head"], ["lm_head", "model.embed_tokens"]])
def test_a_tied_head_is_read_as_transformers_reads_it(stored, tmp_path):
    def rename(tensors):
        table = tensors.pop("model.embed_tokens.weight")
        tensors |= {f"{name}.weight": table * (i + 1) for i, name in enumerate(stored)}

    edit(save_tiny(tmp_path), rename)
    found = StreamedModel(open_checkpoint(tmp_path)).model(token_ids()).logits
    torch.testing.assert_close(found, whole(tmp_path, "llama")(token_ids()).logits)


@pytest.mark.parametrize(
    ("family", "name", "rows", "words"),
    [
        ("qwen2", "lm_head.weight", None, "lm_head.weight is missing"),
        ("llama", "model.layers.1.mlp.up_proj.weight", None, "up_proj.weight is missing"),
        ("llama", "model.norm.weight", 3, r"shape \[3\], but config.json implies \[64\]"),
        ("mixtral", "model.layers.0.block_sparse_moe.experts.1.w2.weight", None, "down_proj"),
    ],
)
def test_what_transformers_would_make_up_is_refused(family, name, rows, words, tmp_path):
    edit(
        save_tiny(tmp_path, family),
        lambda t: t.update({name: t[name][:rows]}) if rows else t.pop(name),
    )
    with pytest.raises(ToolError, match=words):
        StreamedModel(open_checkpoint(tmp_path))


def test_settings_that_steer_only_the_call_are_ignored(tmp_path):
    expected = whole(save_tiny(tmp_path), "llama")(token_ids()).logits
    config = json.loads((tmp_path / "config.json").read_text())
    config |= {"return_dict": False, "pad_token_id": 10**6, "attn_implementation": "some/kernel"}
    (tmp_path / "config.json").write_text(json.dumps(config), "utf-8-sig")
    found = StreamedModel(open_checkpoint(tmp_path)).model(token_ids()).logits
    torch.testing.assert_close(found, expected)


def test_a_layer_that_runs_twice_is_no_stack(tmp_path):
    sizes = {key: getattr(tiny("bert").config, key) for key in ("vocab_size", "hidden_size")}
    config = transformers.AlbertConfig(**sizes, intermediate_size=8, num_hidden_layers=2)
    transformers.AlbertModel(config).save_pretrained(tmp_path)
    with pytest.raises(NotAStack, match="AlbertModel"):
        Stack(StreamedModel(open_checkpoint(tmp_path)))
