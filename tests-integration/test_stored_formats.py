"""Files that earlier releases wrote. Every later release must open them whole.

Never edit or rebuild a folder of stored/. For a new format or version, add a folder beside it.
Each expected.json has an input, and the first values that each artifact gave when it was written.
"""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
from tokenizers import Tokenizer

import calib_data
import ckpt_prune
import coreml_export_llm
import coreml_run
import coreml_w8a8
import torchao_ckpt
from ckpt_run.measuring.heads import Head
from ckpt_run.measuring.tagging import Sentences
from ckpt_run.model.fingerprint import tokenizer_fingerprint
from ckpt_run.row_marks import marks_of
from coreml_to_coreai.planning.calls import Calls
from manifest_common import read_rows, verify

STORED = Path(__file__).parent / "stored"
FOLDERS = sorted(path.name for path in STORED.iterdir() if path.is_dir())
release_0_2 = pytest.mark.parametrize("stored", ["release-0.2"], indirect=True)


@pytest.fixture
def stored(request, tmp_path):
    return shutil.copytree(STORED / getattr(request, "param", "v1"), tmp_path / "stored")


@pytest.fixture
def expected(stored):
    return json.loads((stored / "expected.json").read_text())


def token_ids(folder, text):
    return Tokenizer.from_file(str(next(folder.rglob("tokenizer.json")))).encode(text).ids


def last_logits(model, ids):
    with torch.no_grad():
        return model(torch.tensor([ids])).logits[0, -1, :8]


@pytest.mark.parametrize("stored", FOLDERS, indirect=True)
def test_manifests(stored):
    manifests = sorted(stored.glob("*.manifest.json"))
    assert manifests
    for file in manifests:
        result = verify(file)
        assert {step.status for step in result.lineage} <= {"ok", "recorded"}
        assert json.loads(file.read_text()).items() <= result.manifest.to_json(stored).items()


def test_calibration_rows(stored, expected):
    rows = read_rows(stored / "calib.jsonl")
    assert rows[0].input_ids == expected["input_ids"]
    assert rows.fingerprint == tokenizer_fingerprint(stored / "pruned")
    assert calib_data.stats(stored / "calib.npz").rows == len(rows)


@pytest.mark.parametrize("stored", ["marked-rows"], indirect=True)
def test_marked_rows(stored, expected):
    for name, wanted in expected.items():
        rows = read_rows(stored / name)
        assert rows[0].input_ids == wanted["input_ids"]
        assert marks_of(rows.source) == set(wanted["marks"])
        bare = read_rows(shutil.copy(stored / name, stored / "bare.jsonl"))
        assert marks_of(bare.source, bare) == set(wanted["marks"])


@pytest.mark.parametrize("stored", ["answer-rows"], indirect=True)
def test_rows_with_answers(stored, expected):
    decode = Tokenizer.from_file(str(stored / "tokenizer/tokenizer.json")).decode
    rebuilt = stored / "rebuilt.jsonl"
    calib_data.build(stored / "chats.npz", stored / "tokenizer", rebuilt)
    for rows in map(read_rows, (stored / "chats.jsonl", rebuilt)):
        found = [
            [decode(row.input_ids[slice(*span)], False) for span in row.answers] for row in rows
        ]
        assert found == expected["answers"]


def test_rows_with_the_class_names_of_their_file():
    rows = read_rows(STORED / "class-names.jsonl")
    assert [(row.label, row.label_number) for row in rows] == [("lamp", 1), ("door", 0)]


def test_rows_of_a_search_judge_as_their_source_does(tmp_path):
    rows, encoder = STORED / "search-rows.jsonl", STORED / "release-0.2/encoder"
    source = tmp_path / "source.csv"
    source.write_text(
        "query,positive,negative\na red door,the door is red,the lamp is on\n"
        "a lamp,the lamp is on,\n"
    )
    metric = coreml_run.compare(encoder, data=rows).task_metric
    assert (metric.rows, metric.passages, metric.prompts.query) == (2, 2, "ask ")
    assert metric == coreml_run.compare(encoder, data=source, query_prompt="ask ").task_metric


def test_rows_with_a_tag_for_each_word():
    head = Head("classify-tokens", "logits", ["I-PER", "B-PER", "O"])
    grader = Sentences(read_rows(STORED / "tagged-rows.jsonl"), None, [head, head]).grader()
    metric = grader.grade(np.eye(3)[[1, 0, 2]], np.eye(3)[[1, 2, 2]])
    assert (metric.entities, metric.reference, metric.candidate) == (1, 1, 0)


@pytest.mark.parametrize("name", ["int8", "int4"])
def test_quantized_checkpoints(stored, expected, name):
    model = torchao_ckpt.load(stored / name, dtype=torch.float32)
    np.testing.assert_allclose(last_logits(model, expected["input_ids"]), expected[name], atol=2e-3)
    options = coreml_export_llm.ExportOptions(context=16, max_total_kl="none")  # no original
    assert coreml_export_llm.export(stored / name, stored / "again", options).checks


def test_pruned_checkpoint(stored):
    assert ckpt_prune.validate(stored / "pruned").valid


@pytest.mark.parametrize("name", ["bundle", "w8a8"])
def test_bundles(stored, expected, name):
    logits = coreml_run.Session(coreml_run.load(stored / name)).feed(expected["input_ids"])
    np.testing.assert_allclose(logits[-1, :8], expected[name], atol=1e-2)
    sampling = coreml_export_llm.Sampling(max_new_tokens=2)
    assert "".join(coreml_export_llm.generate(stored / name, "a", sampling, chat=False))


@pytest.mark.parametrize(
    ("stored", "name", "interface"),
    [
        ("release-0.2", "palette", "stateful"),
        ("release-0.2", "engine-palette", "anemll"),
        *(("tiers", name, "stateful") for name in ("blockwise", "coarse", "palette")),
        ("tiers", "engine-palette", "anemll"),
    ],
    indirect=["stored"],
)
def test_tiered_checkpoints(stored, expected, name, interface):
    ids = token_ids(stored / name, expected["text"])
    model = torchao_ckpt.load(stored / name, dtype=torch.float32)
    np.testing.assert_allclose(last_logits(model, ids), expected[name], atol=2e-3)
    options = coreml_export_llm.ExportOptions(context=64, interface=interface)
    made = coreml_export_llm.export(stored / name, stored / "again", options)
    assert made.results["total"]["kl"] > 0
    logits = coreml_run.Session(coreml_run.load(stored / "again")).feed(ids)
    np.testing.assert_allclose(logits[-1, :8], expected[name], atol=1e-2)


@release_0_2
@pytest.mark.parametrize("name", ["palette-bundle", "anemll", "cut-bundle"])
def test_bundles_of_palettes_and_cuts(stored, expected, name):
    ids = token_ids(stored / name, expected["text"])
    logits = coreml_run.Session(coreml_run.load(stored / name)).feed(ids)
    np.testing.assert_allclose(logits[-1, :8], expected[name], atol=1e-2)
    sampling = coreml_export_llm.Sampling(max_new_tokens=2)
    assert "".join(coreml_export_llm.generate(stored / name, "a", sampling, chat=False))


@release_0_2
@pytest.mark.parametrize("name", ["encoder", "encoder-w8a8"])
def test_encoder_bundles(stored, expected, name):
    (answer,) = coreml_run.predict(stored / name, texts=[expected["text"]])
    np.testing.assert_allclose(answer.to_json()["embedding"][:8], expected[name], atol=3e-3)


@release_0_2
def test_an_encoder_bundle_is_quantized(stored):
    made = coreml_w8a8.quantize(stored / "encoder", stored / "again", calib=stored / "texts.jsonl")
    assert made.results["total"]["cosine"] > 0.99


@release_0_2
def test_cut_vocabularies(stored, expected):
    model = transformers.AutoModelForCausalLM.from_pretrained(stored / "cut", dtype=torch.float32)
    logits = last_logits(model, token_ids(stored / "cut", expected["text"]))
    np.testing.assert_allclose(logits, expected["cut"], atol=2e-3)
    options = coreml_export_llm.ExportOptions(context=32)
    total = coreml_export_llm.export(stored / "cut", stored / "again", options).results["total"]
    assert total["worst"] == "held-out"
    total = coreml_w8a8.convert(stored / "cut-encoder", stored / "small").results["total"]
    assert total["worst"] == "held-out"


@pytest.mark.parametrize("stored", ["coreai-0.1"], indirect=True)
def test_a_core_ai_bundle(stored, expected):
    from coreai_runs import run_widened  # which skips without Core AI

    about = json.loads((stored / "palette-coreai/metadata.json").read_text())
    ids = np.int32([token_ids(stored / "palette-coreai", expected["text"])])
    inputs = {"input_ids": ids, "position_ids": np.arange(ids.size, dtype=np.int32)[None]}
    states = dict.fromkeys(("keyCache", "valueCache"), (expected["cache_shape"], "float16"))
    asset = stored / "palette-coreai" / about["assets"]["main"]
    ((found,),) = run_widened(asset, [Calls("main", [inputs], states)])
    np.testing.assert_allclose(found["logits"][0, -1, :8], expected["palette-coreai"], atol=1e-2)
