"""No change to an encoder's config files gives anything but a package or a clear error."""

import json
import shutil
import tempfile
from pathlib import Path

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from w8a8_encoders import checkpoint, edit, sentence_transformer

from coreml_w8a8 import convert
from manifest_common import CheckFailed, ToolError

ABSENT = object()
NUMBERS = [None, True, False, 0, 1, -1, 3, 10**4, 10**30, 0.5, -1.0, 1e30, float("nan")]
OTHERS = ["", "x", "mean", "..", "\0", [], [1], ["x"], [[]], {}, {"0": "a", "7": "b"}, {"x": []}]
VALUES = [ABSENT, *NUMBERS, *OTHERS]
MORE_KEYS = {
    "config.json": ["num_labels", "problem_type", "chunk_size_feed_forward", "is_causal"],
    "sentence_bert_config.json": ["tokenizer_args", "model_args", "modality_config"],
}


def models_in(root):
    checkpoint(folder := root / "bert", num_hidden_layers=1)
    dense = {"in_features": 48, "out_features": 8, "bias": False, "use_residual": False}
    dense["activation_function"] = "torch.nn.Tanh"
    sentence_transformer(
        folder,
        {"pooling_mode": "mean", "embedding_dimension": 48, "include_prompt": True},
        ("Dense", dense, {"linear.weight": torch.ones(8, 48) / 9}),
    )
    edit(folder / "sentence_bert_config.json", max_seq_length=8, do_lower_case=False)
    model = {"prompts": {"q": "Q"}, "default_prompt_name": "q", "truncate_dim": 4}
    edit(folder / "config_sentence_transformers.json", model_type="SentenceTransformer", **model)
    checkpoint(root / "roberta", "roberta", "classify", num_hidden_layers=1)
    checkpoint(root / "distilbert", "distilbert", "classify-tokens", n_layers=1)
    checkpoint(root / "mpnet", "mpnet", num_hidden_layers=1)
    return root


def places(root):
    """Each file, with each key that it has or may have."""
    for file in sorted(root.rglob("*.json")):
        content = json.loads(file.read_text())
        part = content[-1] if isinstance(content, list) else content
        more = MORE_KEYS.get(file.name, []) if file.parent.parent == root else []
        yield from ((file.relative_to(root), key) for key in dict.fromkeys([*part, *more]))


def convert_mutated(root, file, key, value):
    with tempfile.TemporaryDirectory() as scratch:
        folder = shutil.copytree(root / file.parts[0], Path(scratch, file.parts[0]))
        content = json.loads((root / file).read_text())
        part = content[-1] if isinstance(content, list) else content
        part[key] = value
        if value is ABSENT:
            del part[key]
        Path(scratch, file).write_text(json.dumps(content))
        out = Path(scratch, "out.mlpackage")
        try:
            manifest = convert(folder, out)
        except CheckFailed:
            raise  # the package is wrong, which is no refusal
        except ToolError:
            assert not out.exists()
            return "refused"
        assert manifest.checks and out.exists()
        return "converted"


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    return models_in(tmp_path_factory.mktemp("models"))


@settings(max_examples=40, derandomize=True, database=None, deadline=None)
@given(st.data(), st.sampled_from(VALUES))
def test_a_mutated_config_is_converted_or_refused(root, data, value):
    convert_mutated(root, *data.draw(st.sampled_from(list(places(root)))), value)


def test_the_three_outcomes_are_told_apart(root, monkeypatch):
    config = Path("bert/config.json")
    assert convert_mutated(root, config, "chunk_size_feed_forward", 0) == "converted"
    assert convert_mutated(root, config, "hidden_act", "x") == "refused"
    monkeypatch.setattr("coreml_w8a8.encoders.tokens._MASKED", 0.0)
    with pytest.raises(CheckFailed):
        convert_mutated(root, Path("mpnet/config.json"), "chunk_size_feed_forward", 0)
