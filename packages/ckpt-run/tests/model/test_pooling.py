import json

import pytest

from ckpt_run.model.pooling import read_pooling
from manifest_common import ToolError
from manifest_common.model.source import ModelSource

MODEL, TRANSFORMER = "config_sentence_transformers.json", "sentence_bert_config.json"


def folder_with(folder, kinds, files):
    types = [kind if "." in kind else f"sentence_transformers.models.{kind}" for kind in kinds]
    modules = [{"type": name, "path": f"m{i}" if i else ""} for i, name in enumerate(types)]
    configs = {f"m{index}/config.json": {} for index in range(1, len(kinds))}
    for name, content in {"modules.json": modules, **configs, **files}.items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text(json.dumps(content))
    return ModelSource(folder)


@pytest.mark.parametrize(
    ("config", "modes"),
    [
        ({"pooling_mode_mean_tokens": False}, ["mean"]),
        ({"pooling_mode_lasttoken": True, "pooling_mode_max_tokens": True}, ["max", "lasttoken"]),
        ({"pooling_mode": ["mean", "cls"], "pooling_mode_max_tokens": True}, ["mean", "cls"]),
    ],
)
def test_old_and_new_configs_name_the_modes(tmp_path, config, modes):
    source = folder_with(tmp_path, ["Transformer", "Pooling"], {"m1/config.json": config})
    assert read_pooling(source).modes == modes


def test_a_cross_encoder_has_no_pooling(tmp_path):
    files = {
        MODEL: {"model_type": "CrossEncoder", "activation_fn": "torch.nn.modules.linear.Identity"},
        TRANSFORMER: {"transformer_task": "sequence-classification"},
    }
    assert read_pooling(folder_with(tmp_path, ["Transformer"], files)) is None


@pytest.mark.parametrize(
    "kinds",
    [
        ["Transformer"],
        ["Transformer", "pylate.models.Dense.Dense"],
        ["Transformer", "Dense", "Pooling"],
        ["Transformer", "Pooling", "Pooling"],
        ["Transformer", "Pooling", "own.Normalize"],
        ["MLMTransformer", "SpladePooling"],
    ],
)
def test_other_chains_are_refused(tmp_path, kinds):
    with pytest.raises(ToolError, match=f"chains {', '.join(kinds)};"):
        read_pooling(folder_with(tmp_path, kinds, {}))


@pytest.mark.parametrize(
    ("file", "key", "value"),
    [
        (MODEL, "similarity_fn_name", "MaxSim"),
        (MODEL, "new_setting", 1),
        (TRANSFORMER, "config_args", {"num_hidden_layers": 1}),
        (TRANSFORMER, "modality_config", {"text": {"method_output_name": "pooler_output"}}),
        (TRANSFORMER, "query_length", 32),
        ("m1/config.json", "include_prompt", False),
        ("m1/config.json", "pooling_mode", "median"),
        ("m2/config.json", "module_input_name", "token_embeddings"),
        ("m2/config.json", "activation_function", "own.Tanh"),
    ],
)
def test_other_settings_are_refused_by_name(tmp_path, file, key, value):
    source = folder_with(tmp_path, ["Transformer", "Pooling", "Dense"], {file: {key: value}})
    with pytest.raises(ToolError, match=f"{key}=.* in {file}"):
        read_pooling(source)
