"""What an error is predicted to cost, and that it is measured once."""

import io
import os

import pytest
import torch
import transformers
from ckpt_models import save_tiny, save_tokenizer, token_ids, write_rows
from safetensors.torch import save_file
from torchao_models import read_file, run

from ckpt_run.running.devices import works
from ckpt_run.running.loading import StreamedModel
from ckpt_run.sampling import decoding
from manifest_common import Row, open_checkpoint
from torchao_ckpt import Recipe, quantize_checkpoint
from torchao_ckpt.solver import saved, sensitivity
from torchao_ckpt.solver.sums import Sensitivity


def measure(folder, ids, keys, device="cpu"):
    rows = [Row(row, [1] * len(row)) for row in ids.tolist()]
    streamed = StreamedModel(open_checkpoint(folder), device, keep=False)
    return {key: found for key, found, _ in sensitivity.measure(streamed, rows, keys, None, 0)}


def predicted(found, error):
    return found.rows @ ((error @ found.hessian) * error).sum(1) / 2


@pytest.mark.parametrize("family", ["granite", "gemma2", "gemma4"])
def test_sensitivities_predict_the_loss_of_a_small_error(family, tmp_path):
    folder = save_tiny(tmp_path / "m", family, tie_word_embeddings=False, logits_scaling=0.5)
    ids = token_ids(64, 48)
    keys = ["model.layers.0.mlp.down_proj.weight", "model.embed_tokens.weight", "lm_head.weight"]
    if family == "gemma4":  # the later layers read these values as well
        keys += ["model.embed_tokens_per_layer.weight", "model.layers.0.self_attn.v_proj.weight"]
    found = measure(folder, ids, keys)
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    with torch.no_grad():
        p = model(ids).logits.log_softmax(-1)
        for key in keys:
            weight, guessed, true = model.get_parameter(key), 0, 0
            for _ in range(6):  # one error alone can cost twice its share by chance
                error = 0.002 * torch.randn_like(weight)
                weight += error
                true += (p.exp() * (p - model(ids).logits.log_softmax(-1))).sum(-1).mean()
                weight -= error
                guessed += predicted(found[key], error)
            assert 0.6 < guessed / true < 1.6, key


@pytest.mark.skipif(not works("cuda"), reason="needs cuda")
def test_a_gpu_finds_the_same_sensitivities_each_time(tmp_path):
    heads = {"num_attention_heads": 4, "num_key_value_heads": 4, "head_dim": 128}  # fused attention
    folder = save_tiny(tmp_path, "llama", max_position_embeddings=512, hidden_size=512, **heads)
    ids, key = token_ids(8, 512), "model.layers.0.self_attn.q_proj.weight"
    first, second = (measure(folder, ids, [key], "cuda")[key] for _ in range(2))
    assert torch.equal(first.rows, second.rows) and torch.equal(first.hessian, second.hessian)
    assert not torch.are_deterministic_algorithms_enabled()


def test_an_embedders_sensitivities_predict_its_angle(tmp_path):
    folder, ids = save_tiny(tmp_path / "m", "bert"), token_ids(256, 8)
    model = transformers.AutoModel.from_pretrained(folder, dtype=torch.float32)
    model.save_pretrained(tmp_path / "embedder")
    keys = ["encoder.layer.0.output.dense.weight", "embeddings.word_embeddings.weight"]
    found = measure(tmp_path / "embedder", ids, keys)
    with torch.no_grad():
        before = model(ids)[0].mean(1).double()
        for key in keys:
            weight = model.get_parameter(key)
            error = 0.002 * torch.randn_like(weight)
            weight += error
            true = (1 - torch.cosine_similarity(before, model(ids)[0].mean(1).double())).mean()
            weight -= error
            # A row's loss is spread over its tokens.
            assert 0.4 < 8 * predicted(found[key], error) / true < 2.5, key


@pytest.mark.parametrize("head", ["", "ForSequenceClassification", "ForTokenClassification"])
def test_an_encoder_needs_no_data(head, tmp_path):
    config = transformers.AutoConfig.from_pretrained(save_tiny(tmp_path / "bert", "bert"))
    getattr(transformers, f"AutoModel{head}").from_config(config).save_pretrained(tmp_path / "m")
    source = save_tokenizer(tmp_path / "m")
    found = quantize_checkpoint(source, tmp_path / "out", Recipe("blockwise", bits=4)).results
    assert found["uncalibrated"] == [] and found["calibration_tokens"] > 1000
    assert any("word_embeddings" in name for name in found["widths"])
    assert found["total"]["kl"] < 0.001 if head else found["total"]["cosine"] > 0.999
    assert "device_memory" not in found


def test_a_tied_table_that_is_stored_twice_still_counts_as_the_head(tmp_path):
    folder, key = save_tiny(tmp_path / "m"), "model.embed_tokens.weight"
    once = measure(folder, token_ids(), [key])[key].hessian
    tensors = {name: t.clone() for name, t in read_file(folder / "model.safetensors")[0].items()}
    tensors["lm_head.weight"] = tensors[key].clone()
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    torch.testing.assert_close(measure(folder, token_ids(), [key])[key].hessian, once)


def test_a_saved_hessian_keeps_small_columns_beside_huge_ones_and_stays_definite():
    inputs = torch.randn(40, 300) * torch.logspace(-3, 4, 300)
    inputs[:, 7] = 0
    hessian, file = inputs.T @ inputs, io.BytesIO()
    saved.save([("a", Sensitivity(hessian.clone(), torch.ones(3)), "a")], file)
    found = saved.Saved(file).read("a").hessian
    sizes = hessian.diagonal().sqrt().clamp(min=1e-9)
    assert ((found - hessian) / sizes / sizes[:, None]).abs().max() < 0.0051
    assert torch.linalg.eigvalsh((found / sizes / sizes[:, None]).double())[1] > 0.004


@pytest.fixture
def quantize(tmp_path, monkeypatch, capsys):
    """Returns which of the slow stages ran, the output's hash, and the messages."""
    monkeypatch.setenv("COREFIT_CACHE", str(tmp_path / "cache"))
    ran = []
    for module, name in ((decoding, "write_rows"), (sensitivity, "measure")):
        real = getattr(module, name)
        monkeypatch.setattr(module, name, lambda *a, f=real, n=name: ran.append(n) or f(*a))
    save_tokenizer(save_tiny(tmp_path / "m"))

    def command(*flags):
        ran.clear()
        usual = ["-o", tmp_path / "out", "--force", "--samples", 2, "--type", "blockwise"]
        code, manifest, messages = run(capsys, "quantize", tmp_path / "m", *usual, *flags)
        return list(ran), code or manifest["output"]["sha256"], messages

    return command


def test_another_size_or_type_measures_nothing_and_another_input_does(quantize, tmp_path):
    ran, first, _ = quantize("--bits", 4)
    assert ran == ["write_rows", "measure"]
    ran, _, messages = quantize("--type", "palette", "--max-bytes", "1MB")
    assert ran == [] and "sensitivities are reused" in messages
    assert quantize("--bits", 4)[:2] == ([], first)
    for path in (tmp_path / "cache").rglob("*"):
        assert os.stat(path).st_mode & 0o077 == 0  # noqa: PTH116

    rows = write_rows(tmp_path / "rows.jsonl", token_ids())
    assert quantize("--bits", 4, "--calib", rows)[0] == ["measure"]
    assert quantize("--bits", 4, "--seed", 1)[0] == ["write_rows", "measure"]
    tensors = {n: t * 1.5 for n, t in read_file(tmp_path / "m/model.safetensors")[0].items()}
    save_file(tensors, tmp_path / "m/model.safetensors", {"format": "pt"})
    assert quantize("--bits", 4)[0] == ["write_rows", "measure"]


def test_an_interrupted_run_keeps_what_it_finished(quantize, monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    for stage, ran in (
        ("solver.sensitivity._Backward.through", ["write_rows", "measure"]),
        ("solver.grids.Int4.round", ["measure"]),
    ):
        with monkeypatch.context() as patch:
            patch.setattr(f"torchao_ckpt.{stage}", interrupt)
            assert quantize("--bits", 4)[:2] == (ran, 130)
    assert quantize("--bits", 4)[0] == []


def test_rows_of_a_model_that_changed_meanwhile_are_not_kept(quantize, tmp_path, monkeypatch):
    write = decoding.write_rows

    def replacing(*args):
        yield from write(*args)
        os.utime(tmp_path / "m/model.safetensors", (1, 1))

    monkeypatch.setattr(decoding, "write_rows", replacing)
    assert "changed while it was being read" in quantize("--bits", 4)[2]
    assert not list((tmp_path / "cache").rglob("*-*"))


def test_sensitivities_too_large_to_keep_are_said_to_be(quantize, monkeypatch):
    monkeypatch.setattr("ckpt_run.measuring.cache.MAX_BYTES", 50_000)
    assert "sensitivities are not kept for another run: they take" in quantize("--bits", 4)[2]
    assert "measure" in quantize("--bits", 8)[0]
