"""The rules for implicit per-layer lists, against every causal LM config in transformers."""

import inspect
import json
import re
from pathlib import Path

import transformers as tf
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from ckpt_prune.cuts.remap import UnsupportedCutError, remap_config
from ckpt_prune.structure import config_fields as fields
from ckpt_run.model import facts

LISTS = ("layer_types", "mlp_layer_types", "no_rope_layers")


def test_implicit_lists_are_remapped_or_refused():
    compared, wrong = set(), set()
    for family in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES:
        kind = tf.CONFIG_MAPPING[family]
        if not any(name in kind.__dataclass_fields__ for name in LISTS):
            continue
        whole = kind()
        config = json.loads(json.dumps(whole.to_dict()))
        config = {key: value for key, value in config.items() if key not in LISTS}
        depth = facts.depth(config)
        if depth is None or depth < 6:
            continue
        keep = [i for i in range(depth) if i not in (0, 3, 4)]
        try:
            cut = kind.from_dict(remap_config(config, depth, keep))
        except UnsupportedCutError:
            continue
        for name in LISTS:
            if before := getattr(whole, name, None):
                compared.add(family)
                if getattr(cut, name) != [before[i] for i in keep]:
                    wrong.add((family, name))
    assert not wrong
    assert {"gemma2", "gpt_oss", "llama4_text", "qwen3_next", "smollm3"} <= compared


def test_fully_read_families_have_no_field_without_a_rule():
    ruled = {*fields.PER_LAYER, *fields.INDEX_LISTS, *fields.THRESHOLDS, *fields.PERIODS}
    ruled |= {*facts.DEPTH_FIELDS, "per_layer_config", "scale_attn_by_inverse_layer_idx"}
    unruled = set()
    for family in fields.FULLY_READ:
        kind = tf.CONFIG_MAPPING[family]
        code = "".join(p.read_text() for p in Path(inspect.getfile(kind)).parent.glob("modeling_*"))
        read = {*kind.__dataclass_fields__, *re.findall(r'config(?:\.|, ")(\w+)', code)}
        suspect = {name for name in read if fields.SUSPECT.search(name)}
        suspect |= set(re.findall(r"config\.(\w+)\[(?:self\.)?(?:layer_idx|layer_id|i)\]", code))
        unruled |= {(family, name) for name in suspect - ruled if not fields.HARMLESS.search(name)}
    assert not unruled
