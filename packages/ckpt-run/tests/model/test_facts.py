import json

import pytest
import transformers

from ckpt_run.model import facts


@pytest.mark.parametrize(
    ("config", "expected"),
    [
        ({"n_layer": 6, "n_positions": 1024, "vocab_size": 50}, (6, 1024, 50)),
        ({"vocab_size": 9, "text_config": {"num_hidden_layers": 2, "n_ctx": 8}}, (2, 8, 9)),
        ({"model_type": "roberta", "max_position_embeddings": 514}, (12, 512, 50265)),
        ({"model_type": "roberta", "n_positions": 514, "pad_token_id": 0}, (12, 513, 50265)),
        ({"model_max_length": 10**30, "num_layers": "4", "vocab_size": True}, (None, None, None)),
    ],
)
def test_depth_positions_and_vocabulary(config, expected):
    assert (facts.depth(config), facts.positions(config), facts.vocabulary(config)) == expected


@pytest.mark.parametrize("kind", ["llava", "paligemma", "gemma3", "mistral3", "qwen3_5"])
def test_what_a_text_config_leaves_out_is_read_as_its_class_reads_it(kind):
    config = {"model_type": kind, "text_config": {"hidden_size": 64, "num_attention_heads": 2}}
    stated = facts.text_sizes(config)
    text = transformers.AutoConfig.for_model(**config).text_config
    assert stated["model_type"] == text.model_type
    assert (facts.depth(config), facts.positions(config), facts.vocabulary(config)) == (
        text.num_hidden_layers, text.max_position_embeddings, text.vocab_size
    )  # fmt: skip


def test_a_size_under_another_name_is_not_overruled():
    assert facts.depth({"model_type": "gpt2", "num_hidden_layers": 3}) == 3


def test_the_table_of_defaults_is_that_of_transformers():
    """If not, run tools/class_defaults.py."""
    for kind, row in json.loads(facts.CLASS_DEFAULTS.read_text()).items():
        if "text_config" not in row:
            assert transformers.CONFIG_MAPPING[kind]().to_dict().items() >= row.items(), kind
