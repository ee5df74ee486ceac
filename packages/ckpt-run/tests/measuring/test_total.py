"""The total of a chain of steps, against transformers on the first and the last model."""

import json
import shutil
from dataclasses import replace

import pytest
import torch
import transformers
from ckpt_models import save_tiny, save_tokenizer, token_ids, write_rows
from safetensors.torch import load_file, save_file

import ckpt_prune
import torchao_ckpt
from ckpt_run import compare_checkpoints
from ckpt_run.limits import TotalLimits
from ckpt_run.measuring import cache, lineage
from ckpt_run.measuring.reference import Reference
from ckpt_run.measuring.texts import built_in_rows, given_rows
from manifest_common import CheckFailed, ToolError, UsageError, open_checkpoint, read_rows

INT4 = torchao_ckpt.Recipe("int4-weight-only", group_size=32)


@pytest.fixture
def chain(tmp_path, monkeypatch):
    """`original`, `cut` with one of its three layers gone, and two unlike files of rows."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("COREFIT_CACHE", str(tmp_path / "cache"))
    save_tokenizer(save_tiny(tmp_path / "original", num_hidden_layers=3))
    ckpt_prune.prune("original", "cut", ckpt_prune.Selection(layers=2))
    write_rows(tmp_path / "calib.jsonl", token_ids(8, 32))
    write_rows(tmp_path / "other.jsonl", token_ids(6, 40, seed=5))
    return tmp_path


def quantize(source="cut", output="int4", **options):
    options = {"calib": "calib.jsonl", "max_total_kl": "none"} | options
    recipe = replace(INT4, samples=0) if options["calib"] else INT4
    return torchao_ckpt.quantize_checkpoint(source, output, recipe, **options).results["total"]


def counted(model, row):
    logits = model(torch.tensor([row.input_ids])).logits[0]
    if not row.answers:
        return logits
    return torch.cat([logits[a - 1 : b - 1] for a, b in row.answers if a < len(logits)])


@torch.no_grad()
def true_kl(original, quantized, rows):
    models = (
        transformers.AutoModelForCausalLM.from_pretrained(original, dtype=torch.float32),
        torchao_ckpt.load(quantized, dtype="float32"),
    )
    p, q = (torch.cat([counted(m, row) for row in rows]).log_softmax(-1) for m in models)
    return (p.exp() * (p - q)).sum(-1).mean().item()


def test_the_total_is_against_the_original_on_each_kind_of_text(chain):
    total = quantize()
    kinds = built_in_rows(open_checkpoint("original"), True, None)
    expected = {k: true_kl("original", "int4", v) for k, v in kinds.items()}
    assert {kind: found["kl"] for kind, found in total["kinds"].items()} == pytest.approx(
        expected, rel=1e-3
    )
    assert list(expected) == ["prose", "code", "chat"]
    assert total["kl"] == pytest.approx(max(expected.values()), rel=1e-3)
    assert total["tokens"] >= 2000 and 0 < total["stderr"] < total["kl"]
    assert total["against"]["path"] == chain / "original"
    assert compare_checkpoints("original", "int4").kl == total["kl"]


@pytest.mark.parametrize("length", [8, 33, 1000])
@pytest.mark.parametrize(
    "template", [None, "{{ 'x' * 900 }}{{ messages[0].content }}{{ messages[1:] }}"]
)
def test_built_in_text_is_enough_and_fits(length, template, tmp_path):
    folder = save_tokenizer(save_tiny(tmp_path, max_position_embeddings=256), template)
    kinds = built_in_rows(open_checkpoint(folder), True, length)
    rows = [row.input_ids for some in kinds.values() for row in some]
    assert sum(map(len, rows)) >= 2000 and max(map(len, rows)) <= length
    assert len({tuple(row.input_ids) for row in kinds.get("chat", ())}) == (6 if template else 0)


def test_data_alone_judges_unless_it_is_like_the_calibration_rows(chain):
    total = quantize(eval_data="other.jsonl")
    assert list(total["kinds"]) == ["data"]
    rows = read_rows("other.jsonl")
    assert total["kl"] == pytest.approx(true_kl("original", "int4", rows), rel=1e-3)
    write_rows(chain / "part.jsonl", token_ids(8, 32)[:3])
    for name in ("calib", "part"):
        assert quantize(output=name, eval_data=f"{name}.jsonl")["kinds"].keys() > {"data", "prose"}


def test_a_bad_total_is_rejected_and_names_the_step_that_lost_most(chain):
    two = ckpt_prune.Selection(layers=2)
    ckpt_prune.prune("original", "cut", two, max_total_kl=100, force=True)
    with pytest.raises(CheckFailed, match=r"total_kl.*ckpt-prune \(cut\)") as failure:
        quantize(max_total_kl=0.001)
    assert failure.value.manifest.results["total"]["lost_most"] == "ckpt-prune (cut)"
    assert (chain / "int4.rejected").is_dir() and not (chain / "int4").exists()
    with pytest.raises(CheckFailed) as failure:
        quantize("original", max_total_kl=1e-6)
    assert failure.value.manifest.results["total"]["lost_most"] == "torchao-ckpt quantize"


def test_the_default_limits():
    passed = [
        [c.passed for c in TotalLimits().checks(*figures)]
        for figures in [(0.5, None), (0.51, None), (torch.nan, None), (None, 0.95), (None, 0.94)]
    ]
    assert passed == [[True], [False], [False], [True], [False]]
    assert TotalLimits.parse("None").checks(16.0, None) == []
    for wrong in ("nan", "-1", "high"):
        with pytest.raises(UsageError, match="--max-total-kl"):
            TotalLimits.parse(wrong)
    with pytest.raises(UsageError, match="use --max-total-kl"):
        TotalLimits.parse(None, 0.9).require_kind(logits=True)


def retrain(folder):
    tensors = load_file(folder / "model.safetensors")
    tensors["model.norm.weight"] += 0.5
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})


@pytest.mark.parametrize(
    ("harm", "words"), [(shutil.rmtree, "cannot be opened"), (retrain, "changed")]
)
def test_without_its_original_a_step_stops_unless_the_limit_is_lifted(harm, words, chain, caplog):
    harm(chain / "original")
    for limit in (None, 1):
        with pytest.raises(ToolError, match=f"{words}.*--original.*--max-total-kl none") as error:
            quantize(max_total_kl=limit)
        assert error.value.exit_code == 1
    total = quantize()
    assert words in total["skipped"] and "kl" not in total
    assert caplog.text.count("the total is unknown") == 1


def test_a_moved_original_is_pointed_at_once(chain):
    before = quantize()
    (chain / "original").rename("archived")
    with pytest.raises(ToolError, match=r"--original .*cut is not the model"):
        quantize(output="wrong", original="cut")
    total = quantize(output="found", original="archived")
    assert (total["kl"], total["against"]["path"]) == (before["kl"], chain / "archived")
    later = lineage.open_original(open_checkpoint("found").describe(), None)
    assert later.source.folder == chain / "archived"


def test_an_original_may_gain_a_licence_and_labels_but_no_other_config(chain):
    made = open_checkpoint("cut").describe()
    for name in ("USE_POLICY.md", "LICENSE", "labels.txt"):
        (chain / "original" / name).write_text(name)
    assert lineage.open_original(made, None).source.folder == chain / "original"
    for name in ("special_tokens_map.json", "generation_config.json"):  # one new, and one edited
        (chain / "original" / name).write_text("{}")
        with pytest.raises(ToolError, match="has changed since it was used"):
            lineage.open_original(made, None)
        (chain / "original" / name).unlink()


def test_new_weights_start_a_new_original_and_a_new_config_does_not(chain):
    config = json.loads((chain / "cut/config.json").read_text())
    (chain / "cut/config.json").write_text(json.dumps(config | {"use_cache": False}))
    assert quantize()["against"]["path"] == chain / "original"
    retrain(chain / "cut")
    assert quantize(output="tuned")["against"]["path"] == chain / "cut"


def test_a_quantized_checkpoint_is_never_an_original(chain):
    quantize()
    (chain / "int4.manifest.json").unlink()
    torchao_ckpt.dequantize_checkpoint("int4", "plain")
    assert "is quantized" in quantize("plain", "again")["skipped"]


def test_the_original_runs_once_and_the_cache_is_checked_and_bounded(chain, monkeypatch):
    ran, write = [], Reference._write_states

    def spy(self, rows, file):
        ran.append(self.checkpoint.source.folder.name)
        write(self, rows, file)

    monkeypatch.setattr(Reference, "_write_states", spy)
    first = quantize()
    assert (quantize(output="warm"), ran.count("original")) == (first, 3)
    entry = next(cache.folder().iterdir())
    entry.write_bytes(bytes(entry.stat().st_size))
    assert (quantize(output="damaged"), ran.count("original")) == (first, 4)

    monkeypatch.setattr(cache, "MAX_BYTES", 200_000)
    quantize(output="other", eval_data="other.jsonl")
    assert 0 < sum(path.stat().st_size for path in cache.folder().iterdir()) <= 200_000
    monkeypatch.setenv("COREFIT_CACHE", str(chain / "calib.jsonl"))
    assert quantize(output="unwritable") == first


def test_a_model_that_overflows_the_type_that_it_is_saved_in_fails(chain):
    tensors = load_file("original/model.safetensors")
    for name in ("gate", "up"):
        tensors[f"model.layers.0.mlp.{name}_proj.weight"] *= 2000
    save_file(tensors, "original/model.safetensors", {"format": "pt"})
    options = {"eval_data": "other.jsonl", "max_kl": 0.1}
    torchao_ckpt.quantize_checkpoint("original", "wide", **options)
    with pytest.raises(CheckFailed, match="kl is inf"):
        torchao_ckpt.quantize_checkpoint("original", "half", dtype="float16", **options)
    with torch.no_grad():
        assert not torchao_ckpt.load("half.rejected")(token_ids()).logits.isfinite().all()


def test_a_package_in_the_originals_folder_does_not_hide_it(chain):
    (chain / "original/model.mlpackage").mkdir()
    original = lineage.open_original(open_checkpoint("cut").describe(), None)
    assert original.source.folder.name == "original"


def test_an_earlier_kl_is_not_set_against_a_cosine(chain):
    cut = open_checkpoint("cut").describe()
    cut = replace(cut, manifest=replace(cut.manifest, results={"total": {"kl": 0.4, "rows": "x"}}))
    total = {"cosine": 0.9, "rows": "x"}
    assert lineage.lost_most(cut, "convert", total, 0.09) == "convert"
    assert lineage.lost_most(cut, "convert", total, None) == "ckpt-prune (cut) or convert"


def test_long_rows_are_cut_for_an_encoder_with_no_tokenizer(tmp_path):
    original = Reference(open_checkpoint(save_tiny(tmp_path / "m", "bert")))
    data = read_rows(write_rows(tmp_path / "rows.jsonl", token_ids(2, 12)))
    rows = given_rows(data, original, None, 8)
    assert [row.input_ids for row in rows] == token_ids(2, 12)[:, [*range(7), -1]].tolist()
