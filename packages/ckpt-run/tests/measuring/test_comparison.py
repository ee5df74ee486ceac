"""`ckpt-run compare`, against figures computed with transformers and torchao alone."""

import json

import pytest
import torch
import transformers
from ckpt_models import roughen, save_tiny, tiny, token_ids, write_rows
from torch.nn import functional

import ckpt_prune
import torchao_ckpt
from ckpt_run import Reference, cli, compare_checkpoints
from ckpt_run.measuring.comparison import require_figures
from ckpt_run.running.loading import StreamedModel
from manifest_common import ToolError, UsageError, open_checkpoint, read_rows

ROWS = [row[: 7 + 19 * (i % 4)] for i, row in enumerate(token_ids(9, 64).tolist())]


@pytest.fixture
def rows(tmp_path):
    return write_rows(tmp_path / "rows.jsonl", ROWS)


@torch.no_grad()
def logits(model):
    return [model(torch.tensor([row])).logits[0] for row in ROWS]


def divergence(p, q):
    p, q = p.log_softmax(-1), q.log_softmax(-1)
    return functional.kl_div(q, p, log_target=True, reduction="none").sum(-1)


@pytest.mark.parametrize("kind", ["int8-dynamic", "float8-weight-only", "int4-weight-only"])
def test_a_quantized_model_is_measured_as_torchao_runs_it(kind, rows, tmp_path, monkeypatch):
    monkeypatch.setattr("ckpt_run.running.loading.RESIDENT_BYTES", 0)
    source = save_tiny(tmp_path / "source", dtype=torch.float32)
    recipe = torchao_ckpt.Recipe(kind, embeddings="int8")
    torchao_ckpt.quantize_checkpoint(source, tmp_path / "q", recipe)
    p, q = logits(tiny(dtype=torch.float32)), logits(torchao_ckpt.load(tmp_path / "q"))
    found = compare_checkpoints(source, tmp_path / "q", rows)
    # A row's largest activation is a tie for int8, which the last bit of a sum decides.
    tolerance = 0.05 if kind == "int8-dynamic" else 0.005
    expected = divergence(torch.cat(p), torch.cat(q)).mean().item()
    assert found.kl == pytest.approx(expected, rel=tolerance)
    assert (found.rows, found.tokens) == (9, sum(map(len, ROWS)))
    targets = torch.tensor([token for row in ROWS for token in row[1:]])
    loss = functional.cross_entropy(torch.cat([row[:-1] for row in q]), targets)
    assert found.perplexity == pytest.approx(loss.exp().item(), rel=1e-3)


def test_int8_activations_are_rounded_as_torchao_rounds_them(tmp_path):
    source = save_tiny(tmp_path / "source", dtype=torch.float32)
    torchao_ckpt.quantize_checkpoint(source, tmp_path / "q", torchao_ckpt.Recipe("int8-dynamic"))
    ours = StreamedModel(open_checkpoint(tmp_path / "q")).load("model.layers.0")
    theirs, x = torchao_ckpt.load(tmp_path / "q").model.layers[0], torch.randn(2, 9, 64)
    torch.testing.assert_close(ours.mlp.up_proj(x), theirs.mlp.up_proj(x))


def test_float8_activations_are_rounded_as_torchao_rounds_them(tmp_path):
    source, ids = save_tiny(tmp_path / "source", dtype=torch.float32), token_ids(4, 30)
    torchao_ckpt.quantize_checkpoint(source, tmp_path / "q", torchao_ckpt.Recipe("float8-dynamic"))
    with torch.no_grad():
        p, q = (
            m(ids).logits for m in (tiny(dtype=torch.float32), torchao_ckpt.load(tmp_path / "q"))
        )
    found = compare_checkpoints(source, tmp_path / "q", write_rows(tmp_path / "rows.jsonl", ids))
    kl = divergence(p, q)
    assert found.kl == pytest.approx(kl.mean().item(), rel=5e-3)
    assert found.stderr == pytest.approx(kl.mean(1).std().item() / 2, rel=0.06)


def test_the_command_prints_the_figures_and_judges_them(rows, tmp_path, capsys):
    source, other = save_tiny(tmp_path / "a"), save_tiny(tmp_path / "b", num_hidden_layers=1)
    args = ["compare", str(source), str(other), "--data", str(rows)]
    assert cli.main([*args, "--max-kl", "0.001"]) == 3
    out, err = capsys.readouterr()
    assert json.loads(out).keys() >= {"kl", "top1", "tokens"}
    assert "check failed: kl is" in err
    assert cli.main(args) == 0
    assert cli.main([*args, "--min-cosine", "0.9"]) == 2


def test_a_ruled_out_token_adds_nothing_and_a_broken_reference_is_refused(rows, tmp_path):
    sizes = {"vocab_size": 96, "hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1}
    model = transformers.PhiForCausalLM(transformers.PhiConfig(**sizes, num_attention_heads=2))
    for name, value in (("sound", -torch.inf), ("broken", torch.nan)):
        model.lm_head.bias.data[0] = value
        model.save_pretrained(tmp_path / name)
    assert compare_checkpoints(tmp_path / "sound", tmp_path / "sound", rows).kl == 0
    assert compare_checkpoints(tmp_path / "sound", tmp_path / "broken", rows).kl == torch.inf
    with pytest.raises(ToolError, match="NaN"):
        compare_checkpoints(tmp_path / "broken", tmp_path / "sound", rows)


def test_a_multi_label_head_is_judged_label_by_label(rows, tmp_path):
    config = tiny("bert", num_labels=3, problem_type="multi_label_classification").config
    model = roughen(transformers.BertForSequenceClassification(config).float())
    chances = []
    for name in "ab":
        model.save_pretrained(tmp_path / name)
        chances.append(torch.distributions.Bernoulli(logits=torch.stack(logits(model))))
        model.classifier.bias.data += 2
    expected = torch.distributions.kl_divergence(*chances).sum(1).mean().item()
    found = compare_checkpoints(tmp_path / "a", tmp_path / "b", rows)
    assert (found.kl, found.cosine) == (pytest.approx(expected, rel=1e-3), 1)


def test_rows_past_the_positions_that_roberta_can_use_are_refused(rows, tmp_path):
    settings = tiny("bert").config.to_diff_dict() | {"model_type": "roberta", "pad_token_id": 1}
    transformers.RobertaModel(transformers.RobertaConfig(**settings)).save_pretrained(
        tmp_path / "m"
    )
    with pytest.raises(ToolError, match="62 positions"):
        compare_checkpoints(tmp_path / "m", tmp_path / "m", rows)


def test_a_reranker_has_a_kl_and_a_regression_is_refused_one_at_once(rows, tmp_path):
    model = roughen(transformers.BertForSequenceClassification(tiny("bert", num_labels=1).config))
    chances = []
    for name in "ab":
        model.float().save_pretrained(tmp_path / name)
        chances.append(torch.distributions.Bernoulli(logits=torch.stack(logits(model))))
        model.classifier.bias.data += 2
    expected = torch.distributions.kl_divergence(*chances).mean().item()
    found = compare_checkpoints(tmp_path / "a", tmp_path / "b", rows)
    assert (found.kl, found.cosine) == (pytest.approx(expected, rel=1e-3), 1)
    model.config.problem_type = "regression"
    model.save_pretrained(tmp_path / "c")
    with pytest.raises(UsageError, match="use --min-cosine"):
        require_figures(open_checkpoint(tmp_path / "c"), model, 0.1, None)
    found = compare_checkpoints(tmp_path / "c", tmp_path / "a", rows)
    assert found.kl is None and found.cosine < 0.9


def save_embedder(folder, second):
    return add_modules(save_tiny(folder, "bert"), second)


def add_modules(folder, second="Pooling", mode="cls"):
    modules = {"": "Transformer", "1_Pooling": second}
    listed = [{"path": p, "type": f"sentence_transformers.models.{t}"} for p, t in modules.items()]
    (folder / "modules.json").write_text(json.dumps(listed))
    (folder / "1_Pooling").mkdir()
    (folder / "1_Pooling/config.json").write_text(json.dumps({"pooling_mode": mode}))
    return folder


@pytest.mark.parametrize("tied", [True, False])
def test_an_embedder_that_names_a_causal_class_is_judged_by_its_embeddings(tied, rows, tmp_path):
    source, cut = tmp_path / "a", tmp_path / "cut"
    model = tiny("llama", tie_word_embeddings=tied).float()
    model.model.save_pretrained(source)
    model.config.architectures = ["LlamaForCausalLM"]
    model.config.save_pretrained(source)
    add_modules(source, mode="lasttoken")
    first = ckpt_prune.Selection(layers=1)
    found = ckpt_prune.prune(source, cut, first, data=rows, min_total_cosine="none").results
    with torch.no_grad():
        a, b = (
            torch.stack([side(torch.tensor([row]))[0][0, -1] for row in ROWS])
            for side in (model.model, transformers.AutoModel.from_pretrained(cut))
        )
    expected = functional.cosine_similarity(a, b).mean().item()
    assert found["total"]["cosine"] == pytest.approx(expected, abs=1e-4)
    found = torchao_ckpt.quantize_checkpoint(
        source, tmp_path / "q", eval_data=rows, min_cosine=0.99
    ).results
    assert 0.99 < found["total"]["cosine"] <= 1


def test_a_candidate_with_no_modules_is_pooled_as_the_model_is(rows, tmp_path):
    source, bare = save_embedder(tmp_path / "a", "Pooling"), save_tiny(tmp_path / "b", "bert")
    assert compare_checkpoints(source, bare, rows).cosine == 1


def test_modules_that_cannot_be_run_leave_the_mean_token_and_no_total(rows, tmp_path):
    source, bare = save_embedder(tmp_path / "a", "Router"), save_tiny(tmp_path / "b", "bert")
    found = torchao_ckpt.quantize_checkpoint(source, tmp_path / "q", eval_data=rows).results
    assert "Router" in found["total"]["skipped"]
    plain = torchao_ckpt.quantize_checkpoint(bare, tmp_path / "plain", eval_data=rows).results
    assert found["fidelity"] == plain["fidelity"]


@pytest.mark.parametrize(("change", "words"), [(-1, "fewer"), (1, "more")])
def test_a_runtime_that_gives_other_positions_is_refused(change, words, rows, tmp_path):
    def runtime(rows):
        return (torch.zeros(len(row.input_ids) + change, 96).numpy() for row in rows)

    with pytest.raises(ToolError, match=words):
        Reference(open_checkpoint(save_tiny(tmp_path / "m"))).measure(read_rows(rows), runtime)
