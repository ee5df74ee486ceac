"""A cross-encoder's activation, wherever a version of sentence-transformers has kept it."""

import json

import pytest

from ckpt_run.model.scores import read_activation
from manifest_common import ToolError
from manifest_common.model.source import ModelSource

IDENTITY, TANH = "torch.nn.modules.linear.Identity", "torch.nn.Tanh"
OLD = "sbert_ce_default_activation_function"


def saved(folder, config, settings=None):
    files = {"config.json": {"model_type": "bert", **config}}
    if settings is not None:
        files["config_sentence_transformers.json"] = {"model_type": "CrossEncoder", **settings}
        files["modules.json"] = [{"type": "sentence_transformers.models.Transformer", "path": ""}]
    for name, content in files.items():
        (folder / name).write_text(json.dumps(content))
    return ModelSource(folder)


@pytest.mark.parametrize(
    ("config", "settings", "labels", "expected"),
    [
        ({}, None, 1, "sigmoid"),
        ({}, None, 3, None),
        ({"problem_type": "regression"}, None, 1, None),
        ({"problem_type": "regression"}, {}, 1, "sigmoid"),
        ({OLD: IDENTITY}, None, 1, None),
        ({OLD: "torch.nn.modules.activation.Sigmoid"}, None, 3, "sigmoid"),
        ({OLD: IDENTITY, "sentence_transformers": {"activation_fn": TANH}}, None, 1, "tanh"),
        ({OLD: IDENTITY, "sentence_transformers": {"activation_fn": None}}, None, 1, "sigmoid"),
        ({OLD: IDENTITY}, {"activation_fn": TANH}, 1, "tanh"),
        ({OLD: IDENTITY}, {"activation_fn": None}, 1, None),
    ],
)
def test_the_newest_place_wins_and_one_score_defaults_to_sigmoid(
    tmp_path, config, settings, labels, expected
):
    assert read_activation(saved(tmp_path, config, settings), labels) == expected


@pytest.mark.parametrize(
    ("config", "settings", "words"),
    [
        ({OLD: "own.Sigmoid"}, None, f"{OLD}='own.Sigmoid' in config.json"),
        ({"sentence_transformers": {"activation_fn": [1]}}, None, "activation_fn=.1. in config"),
        ({"sentence_transformers": 4}, None, "sentence_transformers=4"),
        ({}, {"activation_fn": "torch.nn.Softmax"}, "Softmax' in config_sentence_transformers"),
    ],
)
def test_any_other_activation_is_refused_by_name(tmp_path, config, settings, words):
    with pytest.raises(ToolError, match=words):
        read_activation(saved(tmp_path, config, settings), 1)
