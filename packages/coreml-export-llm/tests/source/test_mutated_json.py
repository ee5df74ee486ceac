"""Whatever a config or a bundle's metadata holds, the answer is a result or a `ToolError`."""

import json
import shutil
from contextlib import suppress

import export_models as models
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from coreml_export_llm import ExportOptions, Sampling, estimate, generate
from coreml_export_llm.source import decoding, families
from coreml_export_llm.source.architecture import read_architecture
from coreml_export_llm.source.family import COMMON_FIELDS, FULL
from manifest_common import ToolError

quick = settings(derandomize=True, deadline=None, database=None)

WORDS = ["", "yarn", "longrope", "llama3", "linear", "silu", "sliding_attention", "\ud800"]
ROPE_KEYS = "rope_type rope_theta factor short_factor long_factor partial_rotary_factor beta_fast"
SCALARS = (
    st.none()
    | st.booleans()
    | st.integers(-2, 70)
    | st.sampled_from([2**31 - 1, 2**63, 10**400, 1e-320, 1e300, *WORDS, *families.FAMILIES])
    | st.floats()
)
VALUES = SCALARS | st.recursive(
    SCALARS,
    lambda inner: (
        st.lists(inner, max_size=3)
        | st.dictionaries(st.sampled_from([*ROPE_KEYS.split(), FULL]), inner, max_size=3)
    ),
    max_leaves=5,
)
SETTINGS = [*decoding.APPLIED, *decoding.REFUSED]


def changes(keys):
    return st.dictionaries(st.sampled_from(sorted(keys)), VALUES, min_size=1, max_size=2)


@pytest.fixture(scope="module")
def configs():
    return [json.loads(models.make_config(name).to_json_string()) for name in models.FAMILIES]


@settings(quick, max_examples=500)
@given(data=st.data())
def test_the_config_of_any_family(configs, data):
    config = data.draw(st.sampled_from(configs))
    family = families.FAMILIES.get(config["model_type"], families.FAMILIES["mistral"])
    changed = data.draw(changes({*config, *COMMON_FIELDS, *family.fields}))
    with suppress(ToolError):
        assert read_architecture(config | changed).attention_layers


@pytest.fixture(scope="module")
def scratch(llama, llama_bundle, tmp_path_factory):
    folder = tmp_path_factory.mktemp("mutated")
    shutil.copytree(llama, folder / "model", ignore=shutil.ignore_patterns(decoding.FILE))
    shutil.copytree(llama_bundle, folder / "bundle")
    # Unchanged they work, or every refusal below would prove nothing.
    assert estimate(folder / "model", ExportOptions(context=8)).package_bytes > 0
    assert "".join(generate(folder / "bundle", "Hi", Sampling(3), chat=False))
    return folder


@settings(quick, max_examples=20)
@given(data=st.data())
def test_a_config_beside_weights(llama, scratch, data):
    config = json.loads((llama / "config.json").read_text())
    changed = data.draw(changes(config) | changes(SETTINGS))
    (scratch / "model/config.json").write_text(json.dumps(config | changed))
    with suppress(ToolError):
        assert estimate(scratch / "model", ExportOptions(context=8)).package_bytes > 0


@settings(quick, max_examples=40)
@given(data=st.data())
def test_a_bundles_metadata(llama_bundle, scratch, data):
    metadata = json.loads((llama_bundle / "metadata.json").read_text())
    sampled = changes(SETTINGS).map(lambda some: {"generation": {"do_sample": True} | some})
    changed = data.draw(changes([*metadata, "generation"]) | sampled)
    (scratch / "bundle/metadata.json").write_text(json.dumps(metadata | changed))
    with suppress(ToolError):
        pieces = list(generate(scratch / "bundle", "Hi", Sampling(3), chat=False))
        assert len(pieces) <= 3 and all(pieces)
