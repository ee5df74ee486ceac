"""The commands as a user runs them."""

import io
import json
import shutil
import subprocess
import sys

import pytest
import torch
from ckpt_models import save_tiny, tiny, token_ids, write_rows
from safetensors.torch import save_file
from torch.nn import functional
from torchao_models import from_pretrained, outputs, read_file, relative_error, run

import manifest_common
from ckpt_run.running import tensor_files
from torchao_ckpt import cli, quantize_checkpoint


@pytest.fixture(scope="module")
def int8(llama, tmp_path_factory):
    return quantize_checkpoint(llama, tmp_path_factory.mktemp("q") / "int8").output.path


def pipe(monkeypatch, text):
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(text.encode())))


def test_a_pipeline_keeps_side_files_and_lineage(llama, rows, tmp_path, capsys, monkeypatch):
    source = shutil.copytree(llama, tmp_path / "modèle one")
    (source / "vocab.txt").write_bytes(b"a\r\nb")
    code, first, err = run(capsys, "quantize", source, "-o", tmp_path / "q", "--eval", rows)
    assert code == 0
    assert err.startswith("skipped model.embed_tokens.weight (12.0 KiB)")
    assert [check["name"] for check in first["checks"]] == [
        "non_finite_tensors",
        "tensor_error",
        "total_kl",
    ]
    assert first["results"]["fidelity"]["kl"] > 0
    pipe(monkeypatch, json.dumps(first))
    code, second, err = run(capsys, "dequantize", "-", "-o", tmp_path / "plain")
    assert (code, err) == (0, "")
    assert second["inputs"][0]["manifest"]["output"] == first["output"]
    for name in ("vocab.txt", "config.json", "generation_config.json"):
        ours, theirs = ((folder / name).read_bytes() for folder in (tmp_path / "plain", source))
        assert ours.strip() == theirs.strip()
    assert manifest_common.read_manifest(tmp_path / "q").output.sha256 == first["output"]["sha256"]


def test_two_runs_give_the_same_bytes(llama, rows, tmp_path, capsys):
    args = ["quantize", llama, "-o", tmp_path / "q", "--type", "int4-weight-only", "--calib", rows]
    first = run(capsys, *args)[1]
    code, _, err = run(capsys, *args)
    assert (code, "--force" in err) == (1, True)
    assert run(capsys, *args, "--force")[1] == first


def test_dry_run_predicts_the_result_and_writes_nothing(llama, int8, tmp_path, capsys):
    code, plan, _ = run(capsys, "quantize", llama, "-o", tmp_path / "q", "--dry-run")
    assert (code, list(tmp_path.iterdir())) == (0, [])
    assert plan["bytes"] == sum(t.nbytes for t in read_file(int8 / "model.safetensors")[0].values())
    assert len(plan["quantized"]) == 14


def test_inspect_reads_headers_and_imports_no_framework(int8):
    script = (
        "import sys; from torchao_ckpt import cli; code = cli.main(sys.argv[1:]);"
        "sys.exit(code or 9 * bool({'torch', 'numpy', 'transformers'} & set(sys.modules)))"
    )
    command = [sys.executable, "-c", script, "inspect", int8, "--tensors"]
    report = json.loads(subprocess.run(command, capture_output=True, check=True).stdout)
    assert report["quantization"]["quantization_type"] == "int8_weight_only"
    assert report["parameters"] == tiny().num_parameters()
    assert [t["storage"] for t in report["tensors"]].count("int8-weight-only") == 14


def test_a_fresh_process_prints_no_dependency_noise(llama, rows, tmp_path):
    script = "import sys; from torchao_ckpt import cli; sys.exit(cli.main())"
    others = write_rows(tmp_path / "others.jsonl", token_ids(4, 32, seed=7))
    args = ["--type", "int4-weight-only", "--embeddings", "int8", "--calib", rows, "--eval", others]
    command = [sys.executable, "-c", script, "quantize", llama, "-o", tmp_path / "q", *args]
    done = subprocess.run(command, capture_output=True, check=True)
    assert (done.stderr, done.stdout.count(b"\n")) == (b"", 1)


def test_a_terminal_gets_tables(llama, int8, rows, tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(sys.stdout, "isatty", lambda: True)
    for args, words in [
        (["quantize", llama, "--type", "int4-weight-only", "--dry-run"], "groups of 64"),
        (["quantize", llama, "-o", tmp_path / "q"], "14 layers"),
        (["inspect", llama], "quantization  none"),
        (["inspect", int8, "--tensors"], "[128, 64]"),
        (["compare", llama, int8, "--data", rows], "reference_perplexity"),
    ]:
        assert cli.main(list(map(str, args))) == 0
        assert words in capsys.readouterr().out


def test_compare_agrees_with_transformers(llama, tmp_path, capsys):
    ids = token_ids(5, 40)
    rows = write_rows(tmp_path / "rows.jsonl", ids)
    run(capsys, "quantize", llama, "-o", tmp_path / "q", "--type", "int4-weight-only")
    run(capsys, "dequantize", tmp_path / "q", "-o", tmp_path / "plain", "--dtype", "float32")
    with torch.no_grad():
        p, q = (from_pretrained(f).float()(ids, labels=ids) for f in (llama, tmp_path / "plain"))
    logs = [output.logits.log_softmax(-1).flatten(0, 1) for output in (q, p)]
    expected = {
        "rows": 5,
        "tokens": 200,
        "kl": functional.kl_div(*logs, log_target=True, reduction="batchmean").item(),
        "top1": (p.logits.argmax(-1) == q.logits.argmax(-1)).float().mean().item(),
        "perplexity": q.loss.exp().item(),
        "reference_perplexity": p.loss.exp().item(),
    }
    code, report, _ = run(capsys, "compare", llama, tmp_path / "q", "--data", rows)
    assert 0 < report.pop("stderr") < report["kl"]
    assert (code, report) == (0, pytest.approx(expected, rel=1e-3))
    assert run(capsys, "compare", llama, tmp_path / "q", "--data", rows, "--max-kl", 1e-6)[0] == 3


def test_an_encoder_is_compared_by_cosine(llama, rows, tmp_path, capsys):
    source = save_tiny(tmp_path / "bert", "bert")
    run(capsys, "quantize", source, "-o", tmp_path / "q", "--type", "int4-weight-only")
    code, report, _ = run(capsys, "compare", source, tmp_path / "q", "--data", rows)
    assert (code, "kl" in report) == (0, False)
    assert 0.9 < report["cosine"] < 1
    limited = ["quantize", source, "-o", tmp_path / "r", "--eval", rows]
    assert run(capsys, *limited, "--min-cosine", 1)[0] == 3
    assert run(capsys, *limited, "--max-kl", 1)[0] == 2
    code, _, err = run(capsys, "compare", llama, tmp_path / "q", "--data", rows)
    assert (code, "different kinds of model" in err) == (1, True)


@pytest.mark.parametrize(
    ("limit", "check"),
    [("--max-error=0.001", "tensor_error"), ("--max-kl=0", "kl"), ("--max-bytes=1KB", "bytes")],
)
def test_a_missed_limit_keeps_the_result_as_rejected(limit, check, llama, rows, tmp_path, capsys):
    code, out, err = run(capsys, "quantize", llama, "-o", tmp_path / "q", "--eval", rows, limit)
    assert (code, out) == (3, None)
    assert f"check failed: {check} is" in err
    assert not (tmp_path / "q").exists()
    assert (tmp_path / "q.rejected/model.safetensors").exists()


@pytest.mark.parametrize(
    ("tensor", "code"), [("layers.1.mlp.up_proj._weight_qdata", 3), ("model.norm.weight", 1)]
)
def test_the_check_reads_what_is_on_disk(tensor, code, llama, tmp_path, capsys, monkeypatch):
    append = tensor_files.TensorWriter.append
    monkeypatch.setattr(
        tensor_files.TensorWriter,
        "append",
        lambda self, name, rows: append(self, name, rows.flip(0) if tensor in name else rows),
    )
    result, _, err = run(capsys, "quantize", llama, "-o", tmp_path / "q")
    assert (result, tensor.split("._")[0] in err) == (code, True)
    assert run(capsys, "quantize", llama, "-o", tmp_path / "q", "--no-verify")[1]["checks"] == []


@pytest.mark.parametrize(("value", "code"), [(-torch.inf, 0), (torch.nan, 3)])
def test_a_scalar_may_be_an_open_bound(value, code, tmp_path, capsys):
    source = save_tiny(tmp_path / "source")
    tensors, metadata = read_file(source / "model.safetensors")
    tensors["tower.input_min"] = torch.tensor(value)
    save_file(tensors, source / "model.safetensors", metadata)
    assert run(capsys, "quantize", source, "-o", tmp_path / "q")[0] == code


@pytest.mark.parametrize("value", [torch.nan, torch.inf])
@pytest.mark.parametrize(
    ("name", "code"), [("model.layers.1.mlp.up_proj.weight", 1), ("model.norm.weight", 3)]
)
def test_a_non_finite_source_is_named(name, code, value, tmp_path, capsys):
    source = save_tiny(tmp_path / "source")
    tensors, metadata = read_file(source / "model.safetensors")
    tensors[name].view(-1)[-3] = value
    save_file(tensors, source / "model.safetensors", metadata)
    result, _, err = run(capsys, "quantize", source, "-o", tmp_path / "q")
    assert (result, name in err) == (code, True)


@pytest.mark.parametrize(
    ("args", "code", "words"),
    [
        ("--type int3", 2, "int8-weight-only, int8-dynamic"),
        ("--profile most", 2, "core or all-linear"),
        ("--embeddings int4", 2, "must be int8"),
        ("--group-size 32", 2, "only to --type int4-weight-only"),
        ("--type int4-weight-only --group-size 0", 2, "32, 64"),
        ("--calib rows.jsonl", 2, "only to --type int4-weight-only"),
        ("--max-kl 0.1", 2, "--eval"),
        ("--max-error 0.1 --no-verify", 2, "--no-verify"),
        ("--max-shard-size big", 2, "not a size"),
        ("--dtype int8", 2, "bfloat16"),
        ("--device gpu", 2, "cuda"),
        ("--device cuda:99", 1, "not available"),
        ("--type int4-weight-only --int4-layout tile-packed", 1, "--int4-layout portable"),
        ("--exclude *", 1, "nothing to quantize"),
    ],
)
def test_a_bad_request_gets_one_line(args, code, words, llama, tmp_path, capsys):
    result, out, err = run(capsys, "quantize", llama, "-o", tmp_path / "q", *args.split())
    assert (result, out, err.count("\n")) == (code, None, 1)
    assert err.startswith("error: ")
    assert words in err
    assert not list(tmp_path.iterdir())
    assert run(capsys, "quantize", llama, "--dry-run", *args.split()) == (code, None, err)


def test_the_output_is_never_a_folder_named_like_a_file(llama, tmp_path, capsys):
    code, _, err = run(capsys, "quantize", llama, "-o", tmp_path / "q.safetensors")
    assert (code, "is a folder" in err) == (2, True)


@pytest.mark.parametrize("labels", [1, 3])
def test_compare_sees_an_encoders_head(labels, rows, tmp_path, capsys):
    from transformers import BertForSequenceClassification

    model = BertForSequenceClassification(tiny("bert", num_labels=labels).config)
    model.classifier.weight.data *= 50
    model.save_pretrained(tmp_path / "a")
    model.classifier.weight.data *= -1
    model.save_pretrained(tmp_path / "b")
    args = ["compare", tmp_path / "a", tmp_path / "b", "--data", rows]
    code, report, _ = run(capsys, *args, "--max-kl", 0.01)
    assert (code, report["cosine"], report["top1"]) == (3, 1, 0)
    assert run(capsys, *args, "--min-cosine", 0.99)[0] == 0


def test_the_wrong_kind_of_checkpoint_is_named(llama, int8, tmp_path, capsys):
    assert "already quantized" in run(capsys, "quantize", int8, "-o", tmp_path / "q")[2]
    assert "not quantized" in run(capsys, "dequantize", llama, "-o", tmp_path / "q")[2]
    assert "replace the input" in run(capsys, "quantize", llama, "-o", llama, "--force")[2]


@pytest.mark.hub
def test_a_real_encoder_from_the_hub(tmp_path, capsys):
    from transformers import AutoModel

    name = "sentence-transformers/all-MiniLM-L6-v2"
    code, manifest, _ = run(capsys, "quantize", name, "-o", tmp_path / "q")
    assert (code, manifest["results"]["quantization"]["quantized_modules"]) == (0, 36)
    ours, theirs = (outputs(from_pretrained(m, AutoModel)) for m in (tmp_path / "q", name))
    assert 0 < relative_error(ours, theirs) < 0.1
    assert (tmp_path / "q/1_Pooling/config.json").exists()
