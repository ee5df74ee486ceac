"""The check that export runs: what it reports, and the faults that it must catch."""

import json
import sys

import export_models as models
import pytest
import torch

from coreml_export_llm import ExportOptions, export
from coreml_export_llm.network.graph import Graph
from coreml_export_llm.network.sequence import Cached
from manifest_common import read_manifest

INTERFACES = ["stateful", "swift-transformers", "logits"]


def failed_checks(done, tmp_path):
    done.refused("check failed", "b.rejected", code=3)
    assert not (tmp_path / "b").exists() and not (tmp_path / "b.zip").exists()
    return {c.name for c in read_manifest(tmp_path / "b.rejected").checks if not c.passed}


@pytest.mark.parametrize("interface", INTERFACES)
def test_fidelity_is_recorded(run, llama, llama_model, tmp_path, interface):
    rows = [models.tokens(40, seed) for seed in range(2)] + [[5]]
    (tmp_path / "rows").write_text("".join(json.dumps({"input_ids": r}) + "\n" for r in rows))
    done = run(
        "export", llama, "-o", "b", "--interface", interface, "--context", 48, "--data", "rows"
    )
    fidelity = done.json["results"]["fidelity"]
    losses = [
        torch.nn.functional.cross_entropy(models.expected(llama_model, r)[:-1], torch.tensor(r[1:]))
        for r in rows[:2]
    ]
    perplexity = torch.stack(losses).mean().exp().item()
    assert fidelity["reference_perplexity"] == pytest.approx(perplexity, rel=1e-4)
    assert fidelity["perplexity"] == pytest.approx(perplexity, rel=1e-2)
    assert 0 < fidelity["kl"] < 1e-4 and fidelity["top1"] > 0.95
    tokens = {name: phase["tokens"] for name, phase in fidelity["phases"].items()}
    if interface == "logits":
        assert tokens == {"right_padding": 81, "left_padding": 36}
    else:
        assert tokens == {"prefill": 33, "second_chunk": 32, "steps": 16}
    assert done.err.endswith("To finish, on a Mac: coreml-export-llm compile b\n")


@pytest.mark.parametrize("name", [*models.FAMILIES, "longrope"])
def test_every_family_has_a_reference(name, tmp_path):
    model = models.make_longrope() if name == "longrope" else models.make_model(name)
    options = ExportOptions(context=36, compile=False, max_kl=2e-4)
    manifest = export(models.save(model, tmp_path / "m"), tmp_path / "b", options)
    assert 0 < manifest.results["fidelity"]["kl"] < 2e-4


def test_a_naive_float16_rms_norm_is_caught(run, llama, tmp_path, monkeypatch):
    safe = Graph.rms_norm

    def naive(g, x, gamma, epsilon):
        if type(g).__name__ != "MilGraph":
            return safe(g, x, gamma, epsilon)
        mean = g.op("reduce_mean", x=g.mul(x=x, y=x), axes=[-1], keep_dims=True)
        return g.mul(x=g.mul(x=x, y=g.op("rsqrt", x=mean, epsilon=epsilon)), y=gamma)

    monkeypatch.setattr(Graph, "rms_norm", naive)
    assert "kl" in failed_checks(
        run("export", llama, "-o", "b", "--context", 48, "--zip"), tmp_path
    )


def test_a_stale_state_read_is_caught_though_prefill_is_right(run, llama, tmp_path, monkeypatch):
    write = Cached._write

    def stale(self, state, *args):
        self._made[state] = self._once(("first", state), lambda: self._current(state))
        write(self, state, *args)

    monkeypatch.setattr(Cached, "_write", stale)
    failed = failed_checks(run("export", llama, "-o", "b", "--context", 48), tmp_path)
    assert failed == {"kl", "kl_second_chunk", "kl_steps"}


def test_max_kl_sets_the_limit(run, llama, tmp_path):
    done = run("export", llama, "-o", "b", "--context", 48, "--max-kl", 1e-9)
    assert "kl" in failed_checks(done, tmp_path)


def test_too_little_memory_is_said_before_any_work(run, llama, tmp_path, monkeypatch):
    monkeypatch.setattr("ckpt_run.resources.available_memory", lambda: 2**20)
    monkeypatch.setattr("coreml_export_llm.commands.exporting.measure_peaks", None)
    run("export", llama, "-o", "b").refused("memory", "--no-verify")
    assert not list(tmp_path.iterdir())


def test_rows_of_another_model_are_refused(run, llama, tmp_path):
    (tmp_path / "rows").write_text('{"input_ids": [1, 9999]}\n')
    for flag in ("--data", "--calib"):
        run("export", llama, "-o", "b", flag, "rows").refused("9999", "vocabulary")


@pytest.mark.parametrize("flag", ["--data", "--calib"])
def test_one_token_of_the_users_rows_sets_the_room(run, tmp_path, flag):
    model = models.make_model("granite")
    model.get_input_embeddings().weight.data[382, 3] = 20000  # times 12
    folder = models.save(model, tmp_path / "m")
    rows = [models.tokens(9, seed) for seed in range(70)]
    rows[37] = [*models.tokens(300), 382]
    (tmp_path / "rows").write_text("\n".join(json.dumps({"input_ids": ids}) for ids in rows))
    done = run("export", folder, "-o", "b", "--context", 16, flag, "rows")
    activations = done.json["results"]["activations"]
    assert (activations["peak"], activations["residual_scale"]) == (240000, 1 / 16)


def test_the_check_reaches_decoding_and_the_sliding_window_or_says_so(run, tmp_path):
    model = models.make_model("mistral", sliding_window=300, max_position_embeddings=512)
    command = ("export", models.save(model, tmp_path / "m"), "-o", "b", "--force")
    (tmp_path / "rows").write_text('{"input_ids": [1, 7]}\n')
    done = run(*command, "--data", "rows")
    phases = done.json["results"]["fidelity"]["phases"]
    assert sum(phase["tokens"] for phase in phases.values()) == 2 + 332
    assert phases["steps"]["tokens"] == 8 and "check stops" not in done.err
    assert "past 300" in run(*command, "--verify-tokens", 16).err


def test_configs_that_only_transformers_minds(run, editable, monkeypatch):
    models.edit_config(editable, pad_token_id=9999)
    assert run("export", editable, "-o", "a", "--context", 16).code == 0
    models.edit_config(editable, rms_norm_eps=1)
    monkeypatch.setattr("coreml_export_llm.commands.exporting.measure_peaks", None)
    run("export", editable, "-o", "b").refused("config.json", "rms_norm_eps")


def test_fused_attention_is_not_exported_for_a_check_on_the_cpu_alone(run, llama, monkeypatch):
    monkeypatch.setattr("coreml_run.engine.backends._ON_MACOS", True)
    command = ("export", llama, "--dry-run", "--backend", "coreml", "--compute-units", "cpu-only")
    run(*command).refused("--decompose-attention", "cpu-and-gpu", code=2)
    assert run(*command, "--decompose-attention").code == 0
    assert run(*command, "--interface", "logits").code == 0


@pytest.mark.skipif(sys.platform == "darwin", reason="Apple's runtime is here")
def test_apples_runtime_is_refused_up_front_off_macos(run, llama, llama_bundle):
    run("export", llama, "-o", "b", "--backend", "coreml").refused("macOS")
    run("generate", llama_bundle, "Hi", "--backend", "coreml").refused("macOS")


@pytest.mark.skipif(sys.platform != "darwin", reason="needs Apple's Core ML runtime")
@pytest.mark.parametrize("weights", ["fp16", "int8", "int4"])
@pytest.mark.parametrize(
    ("name", "interface"),
    [
        (n, i)
        for n in ("llama", "gemma2", "gpt2", "qwen3.5")
        for i in INTERFACES
        if (n, i) != ("qwen3.5", "swift-transformers")
    ],
)
def test_on_apples_runtime(name, interface, weights, tmp_path):
    folder = models.save(models.make_model(name), tmp_path / "m")
    options = ExportOptions(interface, 96, weights, backend="coreml", compute_units="cpu-and-gpu")
    manifest = export(folder, tmp_path / "b", options)
    assert manifest.checks and all(check.passed for check in manifest.checks)


@pytest.mark.hub
def test_a_real_model(tmp_path):
    options = ExportOptions(context=64, compile=False)
    fidelity = export("distilbert/distilgpt2", tmp_path / "b", options).results["fidelity"]
    assert fidelity["kl"] < 1e-3 and fidelity["top1"] > 0.9
