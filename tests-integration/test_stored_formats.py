"""Files that earlier releases wrote. Every later release must open them whole.

Never edit or rebuild a folder of stored/. For a new format version, add a folder beside it.
"""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch

import calib_data
import ckpt_prune
import coreml_export_llm
import coreml_run
import torchao_ckpt
from manifest_common import read_rows, verify
from manifest_common.model.fingerprint import tokenizer_fingerprint

VERSIONS = sorted(path for path in (Path(__file__).parent / "stored").iterdir() if path.is_dir())


@pytest.fixture(params=VERSIONS, ids=lambda path: path.name)
def stored(request, tmp_path):
    return shutil.copytree(request.param, tmp_path / "stored")


@pytest.fixture
def expected(stored):
    """Row 0 of calib.jsonl, and what each artifact gave for its last token when it was written."""
    return json.loads((stored / "expected.json").read_text())


def test_manifests(stored):
    manifests = sorted(stored.glob("*.manifest.json"))
    assert len(manifests) >= 7
    for file in manifests:
        result = verify(file)
        assert {step.status for step in result.lineage} <= {"ok", "recorded"}
        assert json.loads(file.read_text()).items() <= result.manifest.to_json(stored).items()


def test_calibration_rows(stored, expected):
    rows = read_rows(stored / "calib.jsonl")
    assert rows[0].input_ids == expected["input_ids"]
    assert rows.fingerprint == tokenizer_fingerprint(stored / "pruned")
    assert calib_data.stats(stored / "calib.npz").rows == len(rows)


@pytest.mark.parametrize("name", ["int8", "int4"])
def test_quantized_checkpoints(stored, expected, name):
    model = torchao_ckpt.load(stored / name, dtype=torch.float32)
    with torch.no_grad():
        logits = model(torch.tensor([expected["input_ids"]])).logits[0, -1]
    np.testing.assert_allclose(logits[:8], expected[name], atol=2e-3)
    options = coreml_export_llm.ExportOptions(context=16)
    assert coreml_export_llm.export(stored / name, stored / "again", options).checks


def test_pruned_checkpoint(stored):
    assert ckpt_prune.validate(stored / "pruned").valid


@pytest.mark.parametrize("name", ["bundle", "w8a8"])
def test_bundles(stored, expected, name):
    logits = coreml_run.Session(coreml_run.load(stored / name)).feed(expected["input_ids"])
    np.testing.assert_allclose(logits[-1, :8], expected[name], atol=1e-2)
    sampling = coreml_export_llm.Sampling(max_new_tokens=2)
    assert "".join(coreml_export_llm.generate(stored / name, "a", sampling, chat=False))
