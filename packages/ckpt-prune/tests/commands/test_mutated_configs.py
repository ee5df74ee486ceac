"""A config with any value in any field that ckpt-prune reads gives a valid cut or a refusal."""

import json

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st
from prune_files import LLAMA, write_checkpoint

from ckpt_prune import Selection, measure, plan, validate
from ckpt_prune.structure import config_fields as fields
from ckpt_prune.structure.schedules import IMPLIED_FIELDS, IMPLIED_LISTS
from manifest_common import ToolError

NAMES = sorted(
    {*LLAMA, *fields.PER_LAYER, *fields.INDEX_LISTS, *fields.THRESHOLDS, *fields.PERIODS}
    | {*fields.MTP_COUNTS, *(name for pair in fields.PERIODS_WITH_OFFSET for name in pair)}
    | {"attention_types", "per_layer_config", "scale_depth", "moe_layer_end_index", "text_config"}
    | {"num_kv_shared_layers", "decoder_sparse_step", "quantization_config", "vision_config"}
    | {"use_sliding_window", "n_layer", "head_dim", "num_local_experts", "auto_map"}
)
FAMILIES = sorted({"llama", "homemade", "gemma4", *IMPLIED_LISTS, *IMPLIED_FIELDS})
KEYS = st.sampled_from(["0", "9", "²", "9" * 5000, "quant_method", "deepstack_visual_indexes"])
SCALARS = st.sampled_from([None, True, -1, 0, 1, 2, 6, 10**400, 0.5, "", "fp8", "MM*-E*"])
VALUES = st.recursive(
    SCALARS,
    lambda inner: (
        st.lists(inner, max_size=2) | inner.map(lambda x: [x] * 6) | st.dictionaries(KEYS, inner)
    ),
    max_leaves=4,
)
CUTS = [Selection(layers=4), Selection(drop_layers=[1]), Selection(max_params=3000)]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_checkpoint(tmp_path_factory.mktemp("mutated"))


@settings(derandomize=True, database=None, deadline=None, max_examples=150)
@given(
    st.sampled_from(FAMILIES),
    st.dictionaries(st.sampled_from(NAMES), VALUES, min_size=1, max_size=2),
    st.sampled_from(CUTS),
)
@example("homemade", {"attn_layer_period": 10**12}, CUTS[1])
@example("homemade", {"attention_types": [[["local"], 10**12]]}, CUTS[1])
@example("llama", {}, CUTS[0])
@example("llama", {}, CUTS[1])
def test_valid_cut_or_refusal(folder, tmp_path_factory, family, changes, cut):
    (folder / "config.json").write_text(json.dumps(LLAMA | {"model_type": family} | changes))
    try:
        measure(folder)
        planned = plan(folder, cut)
    except ToolError:
        assert changes, "a sound config was refused"
        return
    shapes = {tensor.name: tensor.shape for shard in planned.shards.values() for tensor in shard}
    written = write_checkpoint(tmp_path_factory.mktemp("cut"), planned.config, shapes, hollow=True)
    assert validate(written).problems == []
