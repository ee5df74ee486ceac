"""Embedders with a language model's network, laid out as Qwen3-Embedding and EmbeddingGemma are."""

import json

import numpy as np
import pytest
import torch
from w8a8_encoders import checkpoint, edit, letter_tokenizer, sentence_transformer
from w8a8_models import write_rows

from coreml_run import Model, predict, read_bundle, run_row
from coreml_w8a8 import Policy, convert, quantize
from manifest_common import ToolError

IDS = [5, 9, 70, 3, 44, 8, 21, 60, 17, 33, 2]
NORMALIZE = ("Normalize", None, None)


def qwen(folder):
    model = checkpoint(folder, "qwen3")
    edit(folder / "config.json", architectures=["Qwen3ForCausalLM"])
    sentence_transformer(folder, {"pooling_mode_lasttoken": True}, NORMALIZE)
    return lambda ids: model(torch.tensor([ids]))[0][0, -1]


def gemma(folder):
    model = checkpoint(folder, "gemma3_text")
    up, down = torch.randn(96, 48) / 7, torch.randn(48, 96) / 10
    plain = {"activation_function": "torch.nn.modules.linear.Identity", "bias": False}
    dense = [("Dense", plain, {"linear.weight": weight}) for weight in (up, down)]
    sentence_transformer(folder, {"pooling_mode_mean_tokens": True}, *dense, NORMALIZE)
    return lambda ids: down @ up @ model(torch.tensor([ids]))[0][0].mean(0)


@pytest.mark.parametrize("make", [qwen, gemma])
def test_an_embedder_keeps_its_pooling_and_prompts_and_is_quantized(tmp_path, make):
    embed = make(folder := tmp_path / "model")
    letter_tokenizer(folder)
    edit(folder / "tokenizer_config.json", tokenizer_class="BertTokenizer")
    edit(folder / "config_sentence_transformers.json", prompts={"query": "q: ", "document": ""})
    convert(folder, half := tmp_path / "half", seq_len=[8, 16])
    assert read_bundle(half).metadata["prompts"] == {"query": "q: ", "document": ""}
    for ids in (IDS[:3], IDS):
        with torch.no_grad():
            expected = embed(ids)
        np.testing.assert_allclose(
            run_row(Model(half), ids), expected / expected.norm(), atol=0.004
        )

    random = np.random.default_rng(0)
    rows = [random.integers(3, 60, 5 + index % 10).tolist() for index in range(30)]
    calib = write_rows(tmp_path / "rows.jsonl", rows)
    results = quantize(half, tmp_path / "small", calib, Policy(min_cosine=0.99)).results
    assert results["int8_share"] > 0.8 and results["total"]["cosine"] > 0.98


def test_a_decoder_without_pooling_or_with_other_arithmetic_is_refused(tmp_path, out):
    checkpoint(folder := tmp_path / "model", "qwen3")
    with pytest.raises(ToolError, match=r"modules\.json .*coreml-export-llm"):
        convert(folder, out, task="embed")
    sentence_transformer(folder, {})
    edit(folder / "config.json", use_bidirectional_attention=True)
    with pytest.raises(ToolError, match="use_bidirectional_attention"):
        convert(folder, out)


def save_with_messages(folder, template, form="flat"):
    """As sentence-transformers 6 saves a model that it built on a tokenizer with a template."""
    letter_tokenizer(folder)
    edit(folder / "tokenizer_config.json", tokenizer_class="BertTokenizer", chat_template=template)
    edit(folder / "config_sentence_transformers.json", prompts={"query": "q: "})
    text = {"method": "forward", "method_output_name": "last_hidden_state"}
    kinds = {"text": text, "message": text | {"format": form}}
    edit(folder / "sentence_bert_config.json", modality_config=kinds)


@pytest.mark.parametrize(("form", "content"), [("flat", ""), ("structured", "[0].text")])
def test_a_chat_template_that_gives_plain_tokens_is_accepted(tmp_path, form, content):
    embed = qwen(folder := tmp_path / "model")
    template = "[CLS]{% for m in messages %}{{ m.content" + content + " }}{% endfor %}[SEP]"
    save_with_messages(folder, template, form)
    convert(folder, tmp_path / "half", seq_len=8)
    (found,) = predict(tmp_path / "half", texts="a")
    expected = embed([2, 5, 3]).detach()
    np.testing.assert_allclose(found.outputs["embedding"], expected / expected.norm(), atol=0.004)


@pytest.mark.parametrize(
    "template",
    [
        "{% for m in messages %}{{ m.content }}{% endfor %}",
        "[CLS]{% for m in messages %}{{ m.role }}: {{ m.content }}{% endfor %}[SEP]",
        "[CLS]{{ messages[-1].content }}[SEP]",
        "[CLS]{{ task }} {% for m in messages %}{{ m.content }}{% endfor %}[SEP]",
    ],
    ids=["no frame", "roles", "no prompt", "by task"],
)
def test_any_other_template_is_refused_with_a_fix_that_works(tmp_path, out, template):
    qwen(folder := tmp_path / "model")
    save_with_messages(folder, template)
    with pytest.raises(ToolError, match=r'Remove "message" from .* sentence_bert_config\.json'):
        convert(folder, out, seq_len=8)
    settings = folder / "sentence_bert_config.json"
    edit(
        settings,
        modality_config={"text": json.loads(settings.read_text())["modality_config"]["text"]},
    )
    assert convert(folder, out, seq_len=8, verify=False).results["pooling"] == ["lasttoken"]
