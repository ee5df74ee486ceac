"""`compare MODEL PKG` on packages that our own converters did not make."""

import json
import sys

import numpy as np
import pytest
import torch
import transformers
from ckpt_models import VOCAB, tiny
from run_packages import (
    build,
    convert,
    ct,
    ints,
    language_model,
    lm_reference,
    mb,
    run_cli,
    state,
    write_lines,
)
from tokenizers import Tokenizer, models, pre_tokenizers

from coreml_run import InputError, compare_with_checkpoint, package_outputs
from coreml_run.mlpackage import metadata
from manifest_common import Row

ROWS = [[5, 9, 70, 3, 8, 21], [40, 41, 42], list(range(50, 62))]
CUT = [row[:8] for row in ROWS]


def save(folder, kind, **settings):
    """A Llama whose block adds nothing, so that a lookup table is an exact conversion of it."""
    body = tiny(dtype=torch.float32, num_hidden_layers=1, tie_word_embeddings=False, **settings)
    model = kind(body.config).eval().requires_grad_(False)
    model.base_model.load_state_dict(body.model.state_dict())
    for name, parameter in model.named_parameters():
        if "o_proj" in name or "down_proj" in name:
            parameter.zero_()
        elif name.startswith(("lm_head", "score")):
            parameter.normal_(0, 0.2)
    model.save_pretrained(folder)
    hidden = model.base_model(torch.arange(VOCAB)[:, None]).last_hidden_state[:, 0]
    return model, hidden.numpy().astype(np.float16)


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    folder = tmp_path_factory.mktemp("llama")
    model, table = save(folder, transformers.LlamaForCausalLM)
    letters = Tokenizer(models.BPE({chr(32 + i): i for i in range(VOCAB)}, [], unk_token="?"))
    letters.pre_tokenizer = pre_tokenizers.Whitespace()
    letters.save(str(folder / "tokenizer.json"))
    return folder, model, table


@pytest.fixture
def path(tmp_path):
    return tmp_path / "theirs.mlpackage"


@pytest.fixture
def rows(tmp_path):
    return write_lines(tmp_path / "rows.jsonl", *({"input_ids": row} for row in ROWS))


def lookup(table, ids):
    return mb.gather(x=table, indices=ids)


def too_sharp(llama, path, style="logits"):
    """A conversion whose logits are 1.5 times what they should be."""
    _, model, table = llama
    head = (1.5 * model.lm_head.weight.numpy()).astype(np.float16)

    def whole(input_ids):
        scores = mb.linear(x=lookup(table, input_ids), weight=head, name="var_7")
        return mb.softmax(x=scores, name="token_scores") if style == "probabilities" else scores

    def last_only(inputIds, cache):
        last = mb.slice_by_size(x=lookup(table, inputIds), begin=[0, -1, 0], size=[1, 1, 64])
        kept = mb.coreml_update_state(state=cache, value=mb.reshape(x=last, shape=[1, 1, 64]))
        return mb.linear(x=kept, weight=head, name="logits")

    if style != "last token":
        return build(path, whole, ints(1, 8)).path
    shape = ct.Shape((1, ct.RangeDim(1, 8)))
    specs = ints(*shape.symbolic_shape), state(1, 1, 64)
    return build(path, last_only, *specs, inputs=[ct.TensorType("inputIds", shape)]).path


def kl(logits, scale):
    p, q = logits.log_softmax(-1), (scale * logits).log_softmax(-1)
    return float((p.exp() * (p - q)).sum(-1).mean())


@pytest.mark.parametrize("style", ["logits", "probabilities", "last token"])
def test_the_total_is_what_transformers_gives(llama, path, rows, capsys, style):
    command = "compare", llama[0], too_sharp(llama, path, style), "--data", rows
    code, out, _ = run_cli(capsys, *command)
    logits = torch.cat([llama[1](torch.tensor([row])).logits[0] for row in CUT])
    total = json.loads(out)["total"]
    assert (code, total["tokens"]) == (0, 17) and total["top1"] > 0.9
    assert total["kl"] == pytest.approx(kl(logits, 1.5), rel=0.01)
    assert total["against"]["path"] == str(llama[0])
    assert json.loads(run_cli(capsys, *command, "--samples", 1)[1])["total"]["tokens"] == 6


def test_built_in_text_and_a_limit_only_when_named(llama, path, capsys, monkeypatch):
    table = llama[2]
    wrong = build(
        path,
        lambda input_ids: mb.linear(x=lookup(table, input_ids), weight=table, name="logits"),
        ints(1, 64),
    ).path
    code, out, _ = run_cli(capsys, "compare", llama[0] / "model.safetensors", wrong)
    total = json.loads(out)["total"]
    assert code == 0 and total["kl"] > 0.5 and total["tokens"] >= 2000
    assert set(total["kinds"]) == {"prose", "code"}
    monkeypatch.setattr(sys.stdout, "isatty", lambda: True)
    for flag in ("--max-kl", "--max-total-kl"):
        code, out, err = run_cli(capsys, "compare", llama[0], wrong, flag, 0.5)
        assert code == 3 and "total_kl" in err and out.startswith("total ")


@pytest.mark.parametrize("task", ["embed", "hidden"])
def test_an_encoder_is_matched_by_what_it_gives(tmp_path, path, rows, task):
    _, table = save(tmp_path / "model", transformers.LlamaModel)

    def body(input_ids, attention_mask):
        keep = mb.expand_dims(x=mb.cast(x=attention_mask, dtype="fp16"), axes=[2])
        hidden = mb.mul(x=lookup(table, input_ids), y=keep, name="last_hidden_state")
        pooler = mb.reduce_max(x=hidden, axes=[1], name="pooler_output")
        return pooler, mb.reduce_sum(x=hidden, axes=[1]) if task == "embed" else hidden

    package = build(path, body, ints(1, 16), ints(1, 16))
    report = compare_with_checkpoint(tmp_path / "model", package, data=rows, min_cosine=0.9999)
    assert report.task == task and report.passed


def test_a_core_ml_classifier_is_measured_by_its_probabilities(tmp_path, path):
    model, table = save(tmp_path / "m", transformers.LlamaForSequenceClassification, num_labels=3)

    def body(input_ids):
        last = lookup(table.astype(np.float32), input_ids)
        last = mb.reshape(
            x=mb.slice_by_size(x=last, begin=[0, 2, 0], size=[1, 1, 64]), shape=[1, 64]
        )
        return mb.softmax(x=mb.linear(x=last, weight=2 * model.score.weight.numpy()))

    package = convert(path, body, ints(1, 3), classifier_config=ct.ClassifierConfig(list("cab")))
    rows = write_lines(tmp_path / "rows.jsonl", {"input_ids": ROWS[1]})
    report = compare_with_checkpoint(tmp_path / "m", package, data=rows)
    expected = kl(model(torch.tensor(ROWS[1:2])).logits, 2)
    assert (report.task, report.total["kl"]) == ("classify", pytest.approx(expected, rel=0.03))


@pytest.mark.parametrize(
    ("options", "code", "message"),
    [
        ("--tolerance 1", 2, "--tolerance is for two packages"),
        ("--max-error 1", 2, "--max-error is for two packages"),
        ("--samples 1", 2, "--samples needs --data"),
        ("--revision main", 2, "--revision is for Hub ids"),
        ("--min-cosine 0.9", 2, "--min-cosine is for encoders"),
        ("--max-kl 1 --max-total-kl 2", 2, "give one of them"),
    ],
)
def test_an_option_that_does_not_apply_is_refused(llama, path, capsys, options, code, message):
    found = run_cli(capsys, "compare", llama[0], too_sharp(llama, path), *options.split())
    assert found[:2] == (code, "") and message in found[2]


def test_another_model_or_a_missing_extra_is_named(llama, tmp_path, path, capsys, monkeypatch):
    with pytest.raises(InputError, match=r"\(logits \[1, 16, 50\]\) matches .* 96 logits for each"):
        compare_with_checkpoint(llama[0], language_model(path, "logits"))
    other = language_model(tmp_path / "o.mlpackage", "logits", metadata={metadata.TOKENIZER: "x"})
    with pytest.raises(InputError, match="different tokenizers"):
        compare_with_checkpoint(llama[0], other)
    monkeypatch.setitem(sys.modules, "transformers", None)
    code, _, err = run_cli(capsys, "compare", llama[0], path)
    assert code == 1 and "coreml-run[total]" in err


@pytest.mark.parametrize("interface", ["logits", "stateful", "swift-transformers"])
def test_a_package_is_a_candidate_on_every_interface(path, interface):
    outputs = package_outputs(language_model(path, interface).path, steps=2)
    ids = [[3, 4, 5, 6, 7], [9]]
    found = np.concatenate(list(outputs([Row(row, [1] * len(row)) for row in ids])))
    np.testing.assert_allclose(found, np.concatenate([lm_reference(r) for r in ids]), atol=0.02)
    with pytest.raises(InputError, match="a row has 17 tokens"):
        list(outputs([Row([1] * 17, [1] * 17)]))


def test_a_regression_head_is_matched_with_its_score(tmp_path, path):
    kind = transformers.LlamaForSequenceClassification
    model, table = save(tmp_path / "m", kind, num_labels=1, problem_type="regression")
    scores = table @ model.score.weight.numpy().astype(np.float16)[0]

    def body(input_ids):
        last = mb.slice_by_size(x=lookup(scores, input_ids), begin=[0, 1], size=[1, 1])
        return mb.identity(x=last, name="logits")

    rows = write_lines(tmp_path / "rows.jsonl", *({"input_ids": [5, i]} for i in range(10, 20)))
    package = build(path, body, ints(1, 2))
    report = compare_with_checkpoint(tmp_path / "m", package, data=rows, min_cosine=0.999)
    assert report.task == "classify" and report.passed
