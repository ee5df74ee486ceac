"""Config fields tied to layer numbers: each kept layer must read the same after a cut."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ckpt_prune.cuts.remap import UnsupportedCutError, remap_config
from ckpt_prune.structure.schedules import FULL, LINEAR, SLIDING, block_ends

seeded = settings(derandomize=True, database=None, deadline=None, max_examples=40)


@st.composite
def cuts(draw):
    depth = draw(st.integers(2, 16))
    return depth, sorted(draw(st.sets(st.integers(0, depth - 1), min_size=1)))


def per_layer(name):
    return (
        lambda n, a, b: {name: [f"v{(i * a + b) % 5}" for i in range(n)]},
        lambda config, i: config[name][i],
    )


def index_list(name):
    return (
        lambda n, a, b: {name: [i for i in range(n) if (i * a + b) % 3]},
        lambda config, i: i in config[name],
    )


def threshold(name):
    return lambda n, a, b: {name: a + b}, lambda config, i: i < config[name]


# field -> (a config from the depth and two small numbers, what a model reads from it at layer i)
ALWAYS_EXPRESSIBLE = {
    **{
        name: per_layer(name)
        for name in (
            "layer_types",
            "mlp_layer_types",
            "no_rope_layers",
            "layers_block_type",
            "activation_sparsity_pattern",
            "layer_rope_theta",
        )
    },
    **{
        name: index_list(name)
        for name in ("mlp_only_layers", "moe_layers", "cross_attention_layers")
    },
    **{
        name: threshold(name)
        for name in ("first_k_dense_replace", "max_window_layers", "num_dense_layers")
    },
    "per_layer_config": (
        lambda n, a, b: {"per_layer_config": {f"{i:02}": {"x": i} for i in range(b, n, a)}},
        lambda config, i: {int(k): v for k, v in config["per_layer_config"].items()}.get(i),
    ),
    "decoder_sparse_step": (
        lambda n, a, b: {"decoder_sparse_step": a, "mlp_only_layers": [b % n]},
        lambda c, i: i not in c["mlp_only_layers"] and (i + 1) % c["decoder_sparse_step"] == 0,
    ),
}
SOMETIMES_EXPRESSIBLE = {
    "full_attn_idxs": index_list("full_attn_idxs"),
    "attn_layer_indices": index_list("attn_layer_indices"),
    "hybrid_override_pattern": (
        lambda n, a, b: {"hybrid_override_pattern": ("M" * a + "*-E") * n},
        lambda config, i: config["hybrid_override_pattern"][i],
    ),
    "sliding_window_pattern": (
        lambda n, a, b: {"sliding_window_pattern": a},
        lambda config, i: (i + 1) % config["sliding_window_pattern"] == 0,
    ),
    "moe_layer_freq": (
        lambda n, a, b: {"moe_layer_freq": a},
        lambda config, i: i % config["moe_layer_freq"] == 0,
    ),
    "attn_layer_period": (
        lambda n, a, b: {"attn_layer_period": a, "attn_layer_offset": b % a},
        lambda config, i: i % config["attn_layer_period"] == config["attn_layer_offset"],
    ),
    "num_kv_shared_layers": (
        lambda n, a, b: {"num_kv_shared_layers": a % n},
        lambda config, i: i >= config["num_hidden_layers"] - config["num_kv_shared_layers"],
    ),
}
FIELDS = ALWAYS_EXPRESSIBLE | SOMETIMES_EXPRESSIBLE


@pytest.mark.parametrize("field", FIELDS)
@seeded
@given(cuts(), st.integers(1, 5), st.integers(0, 4))
def test_each_kept_layer_reads_as_before(field, cut, a, b):
    (depth, keep), (make, read) = cut, FIELDS[field]
    config = {"num_hidden_layers": depth} | make(depth, a, b)
    if field == "hybrid_override_pattern":
        config[field] = config[field][:depth]
    try:
        after = remap_config(config, depth, keep)
    except UnsupportedCutError as refusal:
        assert field in SOMETIMES_EXPRESSIBLE
        assert field in str(refusal) or "no full-attention layer" in str(refusal)
        return
    assert after["num_hidden_layers"] == len(keep)
    assert [read(after, i) for i in range(len(keep))] == [read(config, i) for i in keep]


@seeded
@given(cuts(), st.integers(1, 5))
def test_period_beside_a_list_is_true_or_gone(cut, period):
    depth, keep = cut
    config = {"model_type": "gemma3_text", "num_hidden_layers": depth}
    after = remap_config(config | {"sliding_window_pattern": period}, depth, keep)
    assert after["layer_types"] == [SLIDING if (i + 1) % period else FULL for i in keep]
    if new := after.get("sliding_window_pattern"):
        assert after["layer_types"] == [
            SLIDING if (i + 1) % new else FULL for i in range(len(keep))
        ]


@seeded
@given(cuts(), st.data())
def test_two_cuts_equal_one(cut, data):
    depth, first = cut
    second = sorted(data.draw(st.sets(st.integers(0, len(first) - 1), min_size=1)))
    config = {"model_type": "gemma2", "num_hidden_layers": depth, "first_k_dense_replace": 1}
    twice = remap_config(remap_config(config, depth, first), len(first), second)
    assert twice == remap_config(config, depth, [first[i] for i in second])


@pytest.mark.parametrize(
    ("config", "keep", "named"),
    [
        ({"model_type": "gemma3n_text"}, [0, 1, 2], "hidden_size_per_layer_input"),
        ({"model_type": "minimax"}, [0, 1, 2], "minimax"),
        ({"model_type": "diffllama"}, [0, 2], "lambda_init"),
        ({"scale_attn_by_inverse_layer_idx": True}, [0, 2], "scale_attn_by_inverse_layer_idx"),
        ({"model_type": "modernbert"}, [1, 2], "layer 0"),
        ({"model_type": "qwen3_5_text"}, [0, 1, 2], "no full-attention layer"),
        ({"model_type": "jamba"}, [0, 2, 3, 4, 5, 6, 7], "expert_layer_period"),
        ({"num_kv_shared_layers": 2}, [0, 1, 6, 7], "values of layer 5"),
        ({"global_layer_ids": [1, 5]}, [0, 1, 2], "global_layer_ids"),
        ({"linear_attn_config": {"kda_layers": [1, 2]}}, [0, 1, 2], "kda_layers"),
        ({"model_type": "granite_swa"}, [0, 2], "derives layer_types"),
        ({"gains": [0.5] * 8}, [0, 1, 2], "gains"),
        ({"model_type": "llama", "auto_map": {"A": "b"}, "attend_every": 3}, [1], "attend_every"),
        ({"model_type": "llama", "global_layer_ids": [1, 5]}, [0, 1], "global_layer_ids"),
        ({"attend_every": 3}, [0, 2], "attend_every"),
    ],
)
def test_refusals_name_the_cause(config, keep, named):
    with pytest.raises(UnsupportedCutError, match=named):
        remap_config(config | {"num_hidden_layers": 8}, 8, keep)


def test_list_that_only_happens_to_be_as_long_as_the_stack_is_untouched():
    config = {"num_hidden_layers": 3, "eos_token_id": [7, 8, 9], "layer_norm_eps": 1}
    assert remap_config(config, 3, [0, 2]) == config | {"num_hidden_layers": 2}


@pytest.mark.parametrize(
    ("family", "idle"),
    [
        ("homemade", {"pooler_num_fc_layers": 3, "classifier_layers": [64, 32], "head_layers": 2}),
        ("homemade", {"freeze_layers": [0, 1], "log_interval": 50, "labels": ["a", "b", "c"]}),
        ("bert", {"num_lstm_layers": 2, "languages": ["en", "fr", "de"]}),
        ("llama", {"attend_every": 3, "training": {"warmup_period": 10}}),
    ],
)
def test_fields_that_only_look_tied_to_layers_stay(family, idle):
    config = {"model_type": family, "num_hidden_layers": 3} | idle
    assert remap_config(config, 3, [0, 2]) == config | {"num_hidden_layers": 2}


def test_residual_scale_that_depends_on_the_depth_is_preserved():
    after = remap_config({"num_hidden_layers": 16, "scale_depth": 1.4}, 16, range(4))
    assert after["scale_depth"] / 4**0.5 == pytest.approx(1.4 / 16**0.5)


@pytest.mark.parametrize(
    ("pattern", "ends"),
    [
        ("LLLFLLLFLLLF", [4, 8, 12]),
        ("LLFLLLFL", [4, 8]),
        ("LLFLLLFLL", [3, 7, 9]),
        ("SSFS", [1, 2, 3, 4]),
        ("LL", [1, 2]),
    ],
)
def test_blocks(pattern, ends):
    assert block_ends([{"L": LINEAR, "F": FULL, "S": SLIDING}[c] for c in pattern]) == ends
