"""Scores, the search and the repair, against figures computed with transformers alone."""

import json
import math
import shutil
import weakref
from types import SimpleNamespace

import prune_models as models
import pytest
import torch
from prune_files import config_of, contents, edit_config, run

from ckpt_prune import Selection, measure, plan, prune, score
from ckpt_prune.scoring import repair
from ckpt_run.running.devices import works
from ckpt_run.running.spool import Spool
from manifest_common import ToolError


def opinionated(family):
    """A model with sharp predictions that depend on its layers. Tied, it would echo its input."""
    model = models.build(family, tie_word_embeddings=False)
    model.get_output_embeddings().weight *= 6
    return model


def quieten(model, layers, factor):
    for index in layers:
        layer = models.layers_of(model)[index]
        layer.self_attn.o_proj.weight *= factor
        layer.mlp.down_proj.weight *= factor


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    """A model whose layers 2 and 5 do little, its folder, and its rows as lists and as a file."""
    folder, model = tmp_path_factory.mktemp("llama"), opinionated("llama")
    quieten(model, (2, 5), 0.3)
    model.save_pretrained(folder / "in")
    rows = models.sampled_rows(model, count=96)
    return model, folder / "in", rows, models.write_rows(folder / "rows.jsonl", rows)


def reference_figures(original, pruned, rows):
    ids = torch.tensor(rows)
    p, q = (m(input_ids=ids).logits.log_softmax(-1) for m in (original, pruned))
    return {
        "perplexity": math.exp(pruned(input_ids=ids, labels=ids).loss),
        "reference_perplexity": math.exp(original(input_ids=ids, labels=ids).loss),
        "kl": float((p.exp() * (p - q)).sum(-1).mean()),
        "top1": float((p.argmax(-1) == q.argmax(-1)).float().mean()),
    }


def test_influence_is_the_cosine_distance_across_each_layer(llama):
    model, folder, rows, calib = llama
    states = model(input_ids=torch.tensor(rows), output_hidden_states=True).hidden_states
    found = score(folder, calib)
    for i in range(7):  # transformers reports the last state after the final norm
        cosine = torch.cosine_similarity(states[i][:, 1:], states[i + 1][:, 1:], dim=-1).mean()
        assert found.layers[i].influence == pytest.approx(1 - float(cosine), abs=1e-5)
    assert {layer.index for layer in found.layers if layer.rank <= 2} == {2, 5}


def test_drop_finds_the_quiet_layers_and_reports_what_it_wrote(llama, tmp_path, capsys):
    model, folder, rows, calib = llama
    done = run(capsys, "prune", folder, "--drop", 2, "--calib", calib, "-o", tmp_path / "a")
    results = done.json["results"]
    assert done.err.startswith("warning: the total is unknown") and done.err.count("\n") == 1
    assert results["dropped_layers"] == [2, 5]
    expected = reference_figures(model, models.load(tmp_path / "a"), rows[5::6])
    assert results["fidelity"] == pytest.approx(expected, rel=1e-3)
    assert results["scoring"]["repair"] == "kept"
    assert results["fidelity"]["kl"] < results["scoring"]["unrepaired"]["kl"]

    prune(folder, tmp_path / "b", Selection(drop=2), calib=calib, repair=False)
    models.assert_is_cut_of(tmp_path / "b", model, (2, 5))
    repaired, plain = models.tensors_of(tmp_path / "a"), models.tensors_of(tmp_path / "b")
    changed = sorted(name for name in plain if not torch.equal(plain[name], repaired[name]))
    assert changed == [f"model.layers.{i}.mlp.down_proj.weight" for i in (1, 3)]

    again = prune(folder, tmp_path / "c", Selection(drop=2), calib=calib, verify=False)
    assert contents(tmp_path / "c") == contents(tmp_path / "a")
    assert again.results["fidelity"] == pytest.approx(results["fidelity"], rel=1e-4)


@pytest.mark.parametrize(
    ("family", "projection"),
    [
        ("gpt2", "mlp.c_proj"),
        ("gpt_neox", "mlp.dense_4h_to_h"),
        ("gemma2", "mlp.down_proj"),
        ("gemma3", "mlp.down_proj"),
        ("qwen3_5", "mlp.down_proj"),
        ("mixtral", "self_attn.o_proj"),
        ("lfm2", "feed_forward.w2"),
        ("exaone4", "mlp.down_proj"),
        ("granitemoehybrid", "shared_mlp.output_linear"),
        ("deepseek_v3", "mlp.shared_experts.down_proj"),
    ],
)
def test_repair_brings_each_family_closer(family, projection, tmp_path):
    model = opinionated(family)
    model.save_pretrained(tmp_path / "in")
    rows = models.sampled_rows(model, count=180, length=10)
    calib = models.write_rows(tmp_path / "rows.jsonl", rows)
    results = prune(
        tmp_path / "in", tmp_path / "out", Selection(drop_layers=[4, 5, 6]), calib=calib
    ).results
    assert results["scoring"]["repair"] == "kept", results["scoring"]
    assert results["scoring"]["repaired_tensors"][0].endswith(f".3.{projection}.weight")
    kl = reference_figures(model, models.load(tmp_path / "out"), rows[5::6])["kl"]
    assert results["fidelity"]["kl"] == pytest.approx(kl, rel=1e-3)
    assert kl < results["scoring"]["unrepaired"]["kl"]


def test_encoder_is_judged_by_cosine_and_padding_is_ignored(tmp_path):
    model = models.build("bert").bert
    model.save_pretrained(tmp_path / "in")
    rows = torch.randint(3, 90, (60, 10), generator=torch.Generator().manual_seed(0))
    line = '{{"input_ids": {}, "attention_mask": {}}}\n'
    padded = (line.format([*row, 0, 0], [1] * 10 + [0, 0]) for row in rows.tolist())
    (tmp_path / "rows.jsonl").write_text("".join(padded))
    manifest = prune(
        tmp_path / "in", tmp_path / "out", Selection(drop=2), calib=tmp_path / "rows.jsonl"
    )
    pruned = type(model).from_pretrained(tmp_path / "out").requires_grad_(False)
    states = [m(input_ids=rows[5::6]).last_hidden_state for m in (model, pruned)]
    cosine = float(torch.cosine_similarity(*states, dim=-1).mean())
    assert manifest.results["fidelity"] == {"cosine": pytest.approx(cosine, abs=1e-4)}


def test_repair_that_does_not_help_is_left_out(llama, tmp_path, monkeypatch, capsys):
    model, folder, _, calib = llama
    solve = repair._Moments.solve
    monkeypatch.setattr(repair._Moments, "solve", lambda moments: -5 * solve(moments))
    done = run(capsys, "prune", folder, "--drop", 2, "--calib", calib, "-o", tmp_path / "out")
    assert done.json["results"]["scoring"]["repair"] == "discarded"
    assert "did not improve" in done.err
    models.assert_is_cut_of(tmp_path / "out", model, (2, 5))


def test_first_layer_has_nothing_before_it_to_repair(llama, tmp_path):
    model, folder, _, calib = llama
    manifest = prune(folder, tmp_path / "out", Selection(drop_layers=[0]), calib=calib)
    assert manifest.results["scoring"]["repair"] == "impossible"
    models.assert_is_cut_of(tmp_path / "out", model, [0])


def test_repair_is_stored_in_the_checkpoints_own_type(llama, tmp_path):
    _, folder, rows, calib = llama
    models.load(folder).bfloat16().save_pretrained(tmp_path / "in")
    (tmp_path / "in/model.safetensors").rename(tmp_path / "in/odd name.safetensors")
    manifest = prune(
        tmp_path / "in/odd name.safetensors",
        tmp_path / "out",
        Selection(layers=6),
        calib=calib,
        verify=False,
    )
    assert manifest.results["scoring"]["repair"] == "kept"
    assert {t.dtype for t in models.tensors_of(tmp_path / "out").values()} == {torch.bfloat16}
    original = models.load(folder).bfloat16().float()
    kl = reference_figures(original, models.load(tmp_path / "out"), rows[5::6])["kl"]
    assert manifest.results["fidelity"]["kl"] == pytest.approx(kl, rel=1e-2)


def test_budget_with_calib_picks_by_score(llama):
    _, folder, _, calib = llama
    budget = Selection(max_params=measure(folder).depths[5].parameters)
    assert plan(folder, budget).dropped == (6, 7)
    assert plan(folder, budget, calib=calib).dropped == (2, 5)


def test_search_keeps_a_full_attention_layer(tmp_path):
    model = models.build("qwen3_5_text")
    quieten(model, (3, 7), 0.0)
    model.save_pretrained(tmp_path / "in")
    calib = models.write_rows(tmp_path / "rows.jsonl", models.IDS.tolist())
    prune(tmp_path / "in", tmp_path / "out", Selection(drop=2), calib=calib)
    assert config_of(tmp_path / "out")["layer_types"].count("full_attention") == 1


def test_max_kl_rejects_the_result(llama, tmp_path, capsys):
    _, folder, _, calib = llama
    cut = ("--layers", 2, "--calib", calib, "--max-kl", 1e-6)
    done = run(capsys, "prune", folder, *cut, "-o", tmp_path / "out")
    assert "kl is" in done.error(3) and done.out == ""
    assert (tmp_path / "out.rejected").is_dir() and not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ([[3, 4, 500], [3, 4, 5]], "past the model's vocabulary"),
        ([[3, 4, 5]] * 20, "at least 2 different rows"),
        ([[3], [4]], "no row of two or more tokens"),
    ],
)
def test_unusable_rows(llama, rows, message, tmp_path):
    calib = models.write_rows(tmp_path / "rows.jsonl", rows)
    with pytest.raises(ToolError, match=message):
        plan(llama[1], Selection(drop=1), calib=calib)


def test_rows_of_any_length_and_the_chart(llama, tmp_path, capsys, monkeypatch):
    calib = models.write_rows(tmp_path / "rows.jsonl", [[5, 6], [7] * 9, [8, 9] * 50])
    done = run(capsys, "score", llama[1], "--calib", calib, "--dtype", "bfloat16")
    assert done.json["tokens"] == 2 + 9 + 64
    assert "cut to the model's 64 positions" in done.err
    monkeypatch.setattr("sys.stdout.isatty", lambda: True)
    lines = run(capsys, "score", llama[1], "--calib", llama[3]).out.splitlines()[1:9]
    bars = [line.count("█") for line in lines]
    assert set(sorted(range(8), key=bars.__getitem__)[:2]) == {2, 5}


def test_tied_decoder_without_architectures_is_not_taken_for_an_encoder(llama, tmp_path):
    models.save(tmp_path / "in", "llama")
    edit_config(tmp_path / "in", without=["architectures"])
    manifest = prune(tmp_path / "in", tmp_path / "out", Selection(layers=7), calib=llama[3])
    assert "perplexity" in manifest.results["fidelity"]


def test_roberta_has_two_positions_fewer_than_its_config_says(tmp_path):
    config = models.tf.RobertaConfig(**models.BASE | {"pad_token_id": 1})
    models.tf.RobertaForMaskedLM(config).save_pretrained(tmp_path)
    calib = models.write_rows(tmp_path / "rows.jsonl", [[1, *[5] * 70, 2]])
    assert score(tmp_path, calib).tokens == 62
    models.save_tokenizer(tmp_path)
    assert score(tmp_path, calib).tokens == 62


def test_long_pair_is_cut_as_the_tokenizer_cuts_it(tmp_path):
    models.save(tmp_path, "bert")
    tokenizer, found = models.save_tokenizer(tmp_path), []
    for length in (1000, 64):
        tokenizer.enable_truncation(length)
        pair = tokenizer.encode("a long question " * 5, "and its answer " * 4)
        row = {"input_ids": pair.ids, "token_type_ids": pair.type_ids}
        (tmp_path / "rows.jsonl").write_text(json.dumps(row))
        found.append(score(tmp_path, tmp_path / "rows.jsonl"))
    assert found[0] == found[1]


def test_waves_and_slabs_change_no_figure(llama, tmp_path, monkeypatch):
    _, folder, rows, _ = llama
    calib = models.write_rows(tmp_path / "rows", [r[: 20 + i % 3] for i, r in enumerate(rows[:24])])

    def figures(name):
        cut = prune(
            folder, tmp_path / name, Selection(drop_layers=[2, 5]), calib=calib, verify=False
        )
        return [x.influence for x in score(folder, calib).layers], cut.results["fidelity"]

    influences, fidelity = figures("whole")
    monkeypatch.setattr("ckpt_run.running.states.WAVE_TOKENS", 100)
    monkeypatch.setattr("ckpt_prune.scoring.influence._SLAB_VALUES", 9000)
    assert figures("parts") == (pytest.approx(influences, abs=2e-6), pytest.approx(fidelity))


def test_layers_that_share_keys_and_values(tmp_path):
    model = models.save(tmp_path / "in", "gemma4_text", **models.GEMMA4)
    rows = torch.randint(3, 90, (12, 10), generator=torch.Generator().manual_seed(0)).tolist()
    calib = models.write_rows(tmp_path / "rows", rows)
    cut = prune(
        tmp_path / "in", tmp_path / "out", Selection(drop_layers=[6]), calib=calib, verify=False
    )
    kl = reference_figures(model, models.load(tmp_path / "out"), rows[5::6])["kl"]
    assert cut.results["fidelity"]["kl"] == pytest.approx(kl, rel=1e-2)


def test_layers_that_pass_several_streams_are_refused(tmp_path):
    sizes = {"vocab_size_per_layer_input": 96, "hidden_size_per_layer_input": 8, "laurel_rank": 4}
    models.save(tmp_path, "gemma3n_text", head_dim=8, num_kv_shared_layers=0, **sizes)
    with pytest.raises(ToolError, match="gemma3n_text layers do not pass on one vector"):
        score(tmp_path, models.write_rows(tmp_path / "rows", models.IDS.tolist()))


@pytest.mark.parametrize("name", ["lm_head.weight", "model.embed_tokens.weight"])
def test_nan_for_one_token_is_refused(name, tmp_path):
    models.save(tmp_path, "mistral")
    models.edit_tensors(tmp_path, lambda tensors: tensors[name][50].fill_(math.nan))
    calib = models.write_rows(tmp_path / "rows", [[5, 50, 6], [7, 50, 8]])
    with pytest.raises(ToolError, match="NaN"):
        plan(tmp_path, Selection(drop=1), calib=calib)


def test_return_dict_changes_nothing(llama, tmp_path):
    shutil.copytree(llama[1], tmp_path / "in")
    edit_config(tmp_path / "in", return_dict=False)
    calib = models.write_rows(tmp_path / "rows", llama[2][:6])
    ours = prune(tmp_path / "in", tmp_path / "a", Selection(layers=7), calib=calib).results
    theirs = prune(llama[1], tmp_path / "b", Selection(layers=7), calib=calib).results
    assert ours["fidelity"] == theirs["fidelity"]


def test_models_that_cannot_be_scored(llama, tmp_path, capsys):
    calib = llama[3]
    models.save(tmp_path, "llama")
    assert "--device" in run(capsys, "score", tmp_path, "--calib", calib, "--device", "x").error(2)
    models.edit_tensors(tmp_path, lambda t: t["model.layers.1.mlp.up_proj.weight"].fill_(math.nan))
    assert "NaN" in run(capsys, "score", tmp_path, "--calib", calib).error()
    edit_config(tmp_path, model_type="granite", attention_bias=True)
    assert "are missing" in run(capsys, "score", tmp_path, "--calib", calib).error()
    edit_config(tmp_path, model_type="homemade", auto_map={"AutoModel": "code.Model"})
    assert "never run" in run(capsys, "score", tmp_path, "--calib", calib).error()


@pytest.mark.parametrize("device", ["cuda", "mps"])
def test_accelerator_agrees_with_the_cpu(llama, device, tmp_path):
    if not works(device):
        pytest.skip(f"no {device} device")
    model, folder, rows, calib = llama
    manifest = prune(folder, tmp_path / "out", Selection(drop=2), calib=calib, device=device)
    expected = reference_figures(model, models.load(tmp_path / "out"), rows[5::6])
    assert manifest.results["fidelity"] == pytest.approx(expected, rel=1e-2)


def test_the_stated_temporary_space_is_enough_and_is_checked_first(llama, tmp_path, monkeypatch):
    _, folder, _, calib = llama
    held, peaks, append = weakref.WeakKeyDictionary(), [], Spool.append

    def counted(spool, tensor):
        held[spool] = held.get(spool, 0) + tensor.nbytes
        peaks.append(sum(held.values()))
        return append(spool, tensor)

    monkeypatch.setattr(Spool, "append", counted)
    needs = plan(folder, Selection(drop=2), calib=calib).needs
    assert 0 < max(peaks) <= needs.temporary_bytes

    peaks.clear()
    free = needs.temporary_bytes - 1
    monkeypatch.setattr("shutil.disk_usage", lambda _: SimpleNamespace(free=free))
    with pytest.raises(ToolError, match=r"needed.*TMPDIR"):
        prune(folder, tmp_path / "out", Selection(drop=2), calib=calib)
    assert not peaks
