"""measure and prune from headers alone, through the command line."""

import codecs
import io
import json
import subprocess
import sys

import pytest
from prune_files import (
    LLAMA,
    Finished,
    config_of,
    contents,
    edit_config,
    llama_shapes,
    run,
    write_checkpoint,
)

from ckpt_prune.copying import passes
from ckpt_prune.options import parse_count
from manifest_common import open_checkpoint, verify


@pytest.fixture
def model(tmp_path):
    return write_checkpoint(tmp_path / "modèle d'entrée", shard_bytes=2500)


@pytest.fixture
def qwen(tmp_path):
    """Qwen3.5-0.8B's config and tensor shapes, with no data behind them."""
    common = {
        "input_layernorm.weight": (1024,),
        "post_attention_layernorm.weight": (1024,),
        "mlp.gate_proj.weight": (3584, 1024),
        "mlp.up_proj.weight": (3584, 1024),
        "mlp.down_proj.weight": (1024, 3584),
    }
    linear = common | {
        "linear_attn.A_log": (16,),
        "linear_attn.dt_bias": (16,),
        "linear_attn.conv1d.weight": (6144, 1, 4),
        "linear_attn.in_proj_qkv.weight": (6144, 1024),
        "linear_attn.in_proj_z.weight": (2048, 1024),
        "linear_attn.in_proj_a.weight": (16, 1024),
        "linear_attn.in_proj_b.weight": (16, 1024),
        "linear_attn.norm.weight": (128,),
        "linear_attn.out_proj.weight": (1024, 2048),
    }
    full = common | {
        "self_attn.q_proj.weight": (4096, 1024),
        "self_attn.k_proj.weight": (512, 1024),
        "self_attn.v_proj.weight": (512, 1024),
        "self_attn.o_proj.weight": (1024, 2048),
        "self_attn.q_norm.weight": (256,),
        "self_attn.k_norm.weight": (256,),
    }
    text = {"embed_tokens.weight": (248_320, 1024), "norm.weight": (1024,)}
    for i in range(24):
        text |= {f"layers.{i}.{k}": v for k, v in (full if i % 4 == 3 else linear).items()}
    shapes = {f"model.language_model.{name}": shape for name, shape in text.items()}
    shapes |= {f"model.visual.blocks.{i}.attn.qkv.weight": (2304, 768) for i in range(12)}
    shapes |= {f"mtp.layers.0.{name}": shape for name, shape in full.items()}
    config = {
        "architectures": ["Qwen3_5ForConditionalGeneration"],
        "model_type": "qwen3_5",
        "tie_word_embeddings": True,
        "vision_config": {"depth": 12},
        "text_config": {
            "model_type": "qwen3_5_text",
            "vocab_size": 248_320,
            "hidden_size": 1024,
            "intermediate_size": 3584,
            "num_hidden_layers": 24,
            "num_attention_heads": 8,
            "num_key_value_heads": 2,
            "head_dim": 256,
            "linear_num_value_heads": 16,
            "linear_value_head_dim": 128,
            "full_attention_interval": 4,
            "layer_types": (["linear_attention"] * 3 + ["full_attention"]) * 6,
            "mlp_only_layers": [],
            "mtp_num_hidden_layers": 1,
        },
    }
    folder = write_checkpoint(tmp_path / "qwen", config, shapes, hollow=True)
    file = "model.safetensors-00001-of-00001.safetensors"
    (folder / "model.safetensors").rename(folder / file)
    index = {"weight_map": dict.fromkeys(shapes, file)}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))
    return folder


def stored(folder):
    tensors = open_checkpoint(folder).tensors
    return {n: t.file.read_bytes()[t.offset : t.offset + t.nbytes] for n, t in tensors.items()}


def test_qwen_counts(qwen, capsys):
    found = run(capsys, "measure", qwen).json
    assert found["text"] == {"parameters": 752_393_024, "bytes": 2 * 752_393_024}
    depths = {depth["layers"]: depth["parameters"] for depth in found["depths"]}
    assert list(depths) == [4, 8, 12, 16, 20, 24]
    assert (depths[4], depths[8]) == (337_299_424, 420_318_144)
    assert found["parts"]["embeddings"]["parameters"] == 248_320 * 1024
    assert found["parts"]["vision"]["parameters"] == 12 * 2304 * 768
    assert found["parts"]["mtp"]["parameters"] == found["layers"][3]["parameters"]
    assert [layer["type"] for layer in found["layers"][2:4]] == [
        "linear_attention",
        "full_attention",
    ]


def test_qwen_budget(qwen, capsys):
    def between(low, high):
        return run(capsys, "prune", qwen, "--min-params", low, "--max-params", high, "--dry-run")

    planned = between("330M", "350M").json
    assert planned["kept_layers"] == [0, 1, 2, 3]
    assert planned["text_after"]["parameters"] == 337_299_424
    assert "full_attention_interval" not in planned["config_changes"]
    assert len(between("330M", "0.6B").json["kept_layers"]) == 16
    assert (
        "--layers 4 has 337,299,424, --layers 8 has 420,318,144" in between("350M", "400M").error()
    )
    assert "4, 8, 12" in run(capsys, "prune", qwen, "--layers", 6, "--dry-run").error()


def test_bytes_are_copied_under_their_new_numbers(model, tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(passes, "CHUNK_BYTES", 50)
    side = ["tokenizer.json", "chat_template.jinja", "generation_config.json"]
    for name in side:
        (model / name).write_text(f'{{ "é":  "{name}", "model": {{"vocab": []}} }}\r\n')
    out = tmp_path / "out"
    cut = ("--drop-layers", "0, 3-4", "--max-shard-size", "2KB")
    done = run(capsys, "prune", model, *cut, "-o", out)
    before, after = stored(model), stored(out)
    expected = {name: data for name, data in before.items() if ".layers." not in name}
    for new, old in enumerate([1, 2, 5]):
        layer = {n: data for n, data in before.items() if f".{old}." in n}
        expected |= {n.replace(f".{old}.", f".{new}."): data for n, data in layer.items()}
    assert after == expected
    assert len(done.json["results"]["shards"]) == 3
    assert all((out / name).read_bytes() == (model / name).read_bytes() for name in side)
    assert config_of(out) == config_of(model) | {"num_hidden_layers": 3}
    assert "quality was not measured" in done.err and "fine-tuning" not in done.err


def test_pipe_lineage_and_same_bytes(model, tmp_path, capsys, monkeypatch):
    first = run(capsys, "prune", model, "--layers", 4, "-o", tmp_path / "a")
    assert "needs fine-tuning" in first.err
    monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(first.out.encode())))
    second = run(capsys, "prune", "-", "--layers", 2, "-o", tmp_path / "b").json
    assert second["inputs"][0]["manifest"] == first.json
    assert [step.status for step in verify(tmp_path / "b").lineage] == ["ok", "ok", "recorded"]
    before = contents(tmp_path)
    assert run(capsys, "prune", model, "--layers", 4, "-o", tmp_path / "a", "--force").json
    assert contents(tmp_path) == before


def test_nothing_is_lost(model, tmp_path, capsys, monkeypatch):
    out = tmp_path / "out"
    assert run(capsys, "prune", model, "--layers", 4, "-o", out).json
    before = contents(tmp_path)
    assert "--force" in run(capsys, "prune", model, "--layers", 2, "-o", out).error()
    assert "input" in run(capsys, "prune", model, "--layers", 2, "-o", model, "--force").error()
    assert run(capsys, "prune", model, "--layers", 2, "-o", out, "--force", "--dry-run").json

    def full_disk(*_):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(passes.Reader, "chunks", full_disk)
    assert "full" in run(capsys, "prune", model, "--layers", 2, "-o", out, "--force").error()
    assert contents(tmp_path) == before


def test_a_failed_write_leaves_nothing_behind(tmp_path):
    model = write_checkpoint(
        tmp_path / "in", LLAMA | {"vocab_size": 9000}, llama_shapes(vocab=9000)
    )
    script = """
import resource, sys
from ckpt_prune.cli import main
resource.setrlimit(resource.RLIMIT_FSIZE, (50_000, 50_000))
sys.exit(main(["prune", sys.argv[1], "--layers", "2", "-o", sys.argv[2]]))
"""
    command = [sys.executable, "-B", "-c", script, model, tmp_path / "out"]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    assert "the disk is full" in Finished(done.returncode, done.stdout, done.stderr).error()
    assert list(tmp_path.iterdir()) == [model]


def test_output_that_fails_validation_is_not_published(model, tmp_path, capsys, monkeypatch):
    monkeypatch.setattr("ckpt_prune.cuts.cut_plan.remap_config", lambda config, *_: dict(config))
    done = run(capsys, "prune", model, "--layers", 4, "-o", tmp_path / "out")
    assert (done.code, done.out) == (3, "")
    assert "config.json says 6 layers" in done.err
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    ("args", "code", "message"),
    [
        ("", 2, "exactly one"),
        ("--layers 2 --drop-layers 1", 2, "exactly one"),
        ("--layers 0", 2, "at least 1"),
        ("--layers 2 --max-kl 0.1", 2, "--calib"),
        ("--layers 2 --max-kl 0.1 --dry-run", 2, "--calib"),
        ("--layers 2 --device cuda", 2, "--device needs --calib"),
        ("--layers 2 --dtype bfloat16", 2, "--dtype needs --calib"),
        ("--layers 2 --no-repair", 2, "--no-repair needs --calib"),
        ("--layers 2 --no-verify", 2, "--no-verify needs --calib"),
        ("--layers 2 --keep-vision", 2, "is not one"),
        ("--layers 2 --revision main", 2, "is for Hub ids"),
        ("--layers 2 --max-total-kl low --dry-run", 2, "or `none`"),
        ("--drop 1 --calib x --no-verify --data x", 2, "leaves the total unmeasured"),
        ("--drop 1 --calib x --no-verify --max-total-kl 1", 2, "leaves the total unmeasured"),
        ("--drop 1 --calib x --max-kl nan", 2, "at least 0"),
        ("--min-params 1K", 2, "needs --max-params"),
        ("--min-params 2K --max-params 1K", 2, "is above"),
        ("--max-params 1,5B", 2, "not a number of parameters"),
        ("--drop-layers 3-1", 2, "backwards"),
        ("--drop-layers 1;2", 2, "like 3,7-9"),
        ("--drop-layers 0-999999999", 2, "limit"),
        ("--layers 2 --max-shard-size big", 2, "not a size"),
        ("--layers 7", 1, "6 layers"),
        ("--drop-layers 6", 1, "0 to 5"),
        ("--drop-layers 0-2 --drop-layers 3-5", 1, "all 6"),
        ("--max-params 10", 1, "--layers 1 has 1,304"),
    ],
)
def test_bad_requests(model, tmp_path, capsys, args, code, message):
    assert message in run(capsys, "prune", model, *args.split(), "-o", tmp_path / "o").error(code)
    assert list(tmp_path.iterdir()) == [model]


@pytest.mark.parametrize("text", ["1.5M", "1500k", "1,500,000", "1_500_000", "0.0015 B"])
def test_counts(text):
    assert parse_count(text) == 1_500_000


def test_config_saved_on_windows(model, capsys):
    expected = run(capsys, "measure", model).json
    text = json.dumps(config_of(model), indent=2).replace("\n", "\r\n")
    (model / "config.json").write_bytes(codecs.BOM_UTF8 + text.encode())
    assert run(capsys, "measure", model).json == expected


def test_bare_file_is_measured_but_not_pruned(tmp_path, capsys):
    file = write_checkpoint(tmp_path / "in") / "model.safetensors"
    (tmp_path / "in/config.json").unlink()
    assert run(capsys, "measure", file).json["text"]["parameters"] == 3784
    assert "config.json" in run(capsys, "prune", file, "--layers", 2, "--dry-run").error()


def test_two_stacks_are_refused(tmp_path, capsys):
    encoder = {f"model.encoder.layers.{i}.fc.weight": (2, 2) for i in range(6)}
    write_checkpoint(tmp_path, shapes=llama_shapes() | encoder)
    assert (
        "more than one stack" in run(capsys, "prune", tmp_path, "--layers", 2, "--dry-run").error()
    )


def test_pooling_over_all_layers_is_refused(model, capsys):
    module = {"type": "sentence_transformers.models.WeightedLayerPooling", "path": ""}
    (model / "modules.json").write_text(json.dumps([module]))
    assert "each layer's output" in run(capsys, "prune", model, "--layers", 2, "--dry-run").error()


def test_terminal_gets_tables(model, tmp_path, capsys, monkeypatch):
    monkeypatch.setattr("sys.stdout.isatty", lambda: True)
    assert "3,784" in run(capsys, "measure", model).out
    assert "3,784" in run(capsys, "validate", model, "--max-params", "4K").out
    assert "num_hidden_layers" in run(capsys, "prune", model, "--layers", 2, "--dry-run").out
    assert "2 of 6" in run(capsys, "prune", model, "--layers", 2, "-o", tmp_path / "out").out
    assert run(capsys, "measure", model, "--json").json["model_type"] == "llama"


def test_missing_extra(model, tmp_path, capsys, monkeypatch):
    monkeypatch.setattr("manifest_common.errors.find_spec", lambda name: None)
    (tmp_path / "rows.jsonl").write_text('{"input_ids": [1, 2]}\n')
    assert "[score]" in run(capsys, "score", model, "--calib", tmp_path / "rows.jsonl").error()


def test_position_needs_no_framework_and_no_tensor_in_memory(tmp_path):
    # Each of the two tables is 32 MB.
    model = write_checkpoint(tmp_path / "in", shapes=llama_shapes(vocab=2_000_000), hollow=True)
    edit_config(model, vocab_size=2_000_000)
    script = """
import sys, tracemalloc
from ckpt_prune import Selection, measure, prune
tracemalloc.start()
measure(sys.argv[1])
prune(sys.argv[1], sys.argv[2], Selection(layers=2))
print(tracemalloc.get_traced_memory()[1], *{"torch", "numpy", "transformers"} & set(sys.modules))
"""
    command = [sys.executable, "-c", script, model, tmp_path / "out"]
    peak, *imported = subprocess.run(command, capture_output=True, check=True).stdout.split()
    assert not imported and int(peak) < 16_000_000
