import pytest

from ckpt_run.model import facts


@pytest.mark.parametrize(
    ("config", "expected"),
    [
        ({"n_layer": 6, "n_positions": 1024, "vocab_size": 50}, (6, 1024, 50)),
        ({"vocab_size": 9, "text_config": {"num_hidden_layers": 2, "n_ctx": 8}}, (2, 8, 9)),
        ({"model_type": "roberta", "max_position_embeddings": 514}, (None, 512, None)),
        ({"model_type": "roberta", "n_positions": 514, "pad_token_id": 0}, (None, 513, None)),
        ({"model_max_length": 10**30, "num_layers": "4", "vocab_size": True}, (None, None, None)),
    ],
)
def test_depth_positions_and_vocabulary(config, expected):
    assert (facts.depth(config), facts.positions(config), facts.vocabulary(config)) == expected
