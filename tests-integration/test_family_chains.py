"""Each kind of layer through a cut by score, a quantizer and export, against transformers."""

import json

import export_calls as calls
import export_models as models
import pytest
import torch

import ckpt_prune
import coreml_run
import coreml_w8a8
import torchao_ckpt
from torchao_ckpt.selection.recipe import Recipe

RECIPES = {
    "int8": Recipe("int8-weight-only"),
    "int4": Recipe("int4-weight-only", embeddings="int8", samples=2),
    "palette": Recipe("palette", bits=6, samples=2),
    "blockwise": Recipe("blockwise", bits=4, samples=2),
}
CASES = [
    *(("gemma4", kind) for kind in RECIPES),
    ("lfm2", "palette"),
    ("olmo2", "int4"),
    ("olmo3", "int8"),
    ("ministral3", "int8"),
    ("ernie4.5", "int4"),
    ("hunyuan", "int8"),
    ("exaone4", "int8"),
    ("granite4", "int4"),
]


def write_rows(path):
    path.write_text(
        "".join(json.dumps({"input_ids": models.tokens(24, n)}) + "\n" for n in range(6))
    )
    return path


@pytest.mark.parametrize(("family", "kind"), CASES)
def test_a_cut_and_quantized_model_exports_as_it_runs(family, kind, tmp_path):
    source = models.save(models.make_model(family), tmp_path / "m")
    rows = write_rows(tmp_path / "rows.jsonl")
    cut, small = tmp_path / "cut", tmp_path / "small"
    ckpt_prune.prune(source, cut, ckpt_prune.Selection(drop=1), calib=rows, samples=0, verify=False)
    calib = None if kind == "int8" else rows
    torchao_ckpt.quantize_checkpoint(cut, small, RECIPES[kind], calib=calib, max_total_kl="none")
    package, ids = calls.exported(small, tmp_path / "b"), models.tokens(40)
    assert package.package.metadata["corefit.weights"] == kind
    loaded = torchao_ckpt.load(small, dtype=torch.float32)
    found = calls.stateful(package, ids, [30, 1, 9])
    assert models.kl(models.expected(loaded, ids), found).mean() < 2e-4


def test_w8a8_of_last_logits_is_calibrated_and_judged_on_every_token(tmp_path):
    source, found = models.save(models.make_model(), tmp_path / "m"), []
    rows = write_rows(tmp_path / "rows.jsonl")
    for logits in ("all", "last"):
        calls.exported(source, tmp_path / logits, logits=logits)
        made = coreml_w8a8.quantize(
            tmp_path / logits, tmp_path / f"{logits}8", calib=rows, samples=0
        )
        found.append([made.results[key]["kl"] for key in ("fidelity", "total")])
    assert found[1] == pytest.approx(found[0], rel=0.05)
    outputs = coreml_run.open_package(tmp_path / "last8").function().outputs
    assert outputs["logits"].shape == (1, 1, models.VOCAB)
