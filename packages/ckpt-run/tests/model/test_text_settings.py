import json

import pytest

from ckpt_run.model.text_settings import TextSettings, default_length, read_text_settings
from manifest_common import ToolError
from manifest_common.model.source import ModelSource


def source(folder, **files):
    files = {"config": {"max_position_embeddings": 1024}, **files}
    for name, content in files.items():
        (folder / f"{name}.json").write_text(json.dumps(content))
    return ModelSource(folder)


@pytest.mark.parametrize(
    ("files", "length"),
    [
        ({}, 512),
        ({"config": {}}, 512),
        ({"config": {"model_type": "roberta", "max_position_embeddings": 66}}, 64),
        ({"tokenizer_config": {"model_max_length": 100}}, 100),
        ({"tokenizer_config": {"model_max_length": 800}}, 512),
        ({"tokenizer_config": {"model_max_length": 800}, "modules": []}, 800),
        ({"tokenizer_config": {"model_max_length": 10**30}, "modules": []}, 1024),
        (
            {"sentence_bert_config": {"max_seq_length": 600}, "tokenizer_config": {"max_len": 9}},
            600,
        ),
        ({"sentence_roberta_config": {"max_seq_length": 2000}}, 1024),
        (
            {
                "sentence_bert_config": {
                    "max_seq_length": 9,
                    "tokenizer_args": {"model_max_length": 7},
                }
            },
            7,
        ),
    ],
)
def test_the_default_length_follows_the_model(tmp_path, files, length):
    assert default_length(source(tmp_path, **files)) == length


def test_text_settings_are_read_whatever_the_modules(tmp_path):
    model = source(
        tmp_path,
        modules=[{"type": "pylate.models.Dense.Dense", "path": "1_Dense"}],
        sentence_bert_config={"max_seq_length": 32, "do_lower_case": True},
        config_sentence_transformers={
            "prompts": {"a": "A: ", "b": "B: "},
            "default_prompt_name": "b",
        },
    )
    assert read_text_settings(model) == TextSettings(32, True, "B: ")


@pytest.mark.parametrize(
    ("file", "key", "value"),
    [
        ("sentence_bert_config", "max_seq_length", "256"),
        ("sentence_bert_config", "do_lower_case", "no"),
        ("sentence_bert_config", "tokenizer_args", {"add_prefix_space": True}),
        ("sentence_bert_config", "processing_kwargs", {"text": {"truncation": False}}),
        ("sentence_bert_config", "modality_config", {"text": {}, "message": {}}),
        ("config_sentence_transformers", "default_prompt_name", "absent"),
    ],
)
def test_a_setting_that_would_give_other_tokens_is_refused_by_name(tmp_path, file, key, value):
    with pytest.raises(ToolError, match=f"{key}=.* in {file}.json"):
        read_text_settings(source(tmp_path, **{file: {key: value}}))
