"""Bundles for Apple's dynamic engine, on Apple's runtime, against transformers."""

import asyncio
import pickle
import platform
import re
import subprocess
import sys
from collections import Counter

import export_models as models
import export_tiers
import numpy as np
import pytest
from coreai_runs import decoding, exported, logits_of, run, tiny_bundle

import coreml_run
from coreml_to_coreai.planning.editing import with_inputs, with_ops
from coreml_to_coreai.planning.fusing import fuse
from coreml_to_coreai.translating.writing import translate, write_asset

IDS = models.tokens(14)  # past the tiny families' sliding windows


def assert_close(expected, bundle):
    (outputs,) = run(bundle, decoding(bundle, IDS))
    divergence = models.kl(expected, logits_of(outputs))
    assert divergence.mean() < 3e-4 and divergence.max() < 2e-3, divergence


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    return tiny_bundle(tmp_path_factory.mktemp("llama"))


@pytest.mark.parametrize("family", models.FAMILIES)
def test_every_family(family, tmp_path):
    model, bundle = tiny_bundle(tmp_path, family)
    assert_close(models.expected(model, IDS), bundle)


@pytest.mark.parametrize(
    ("write", "options"),
    [
        (export_tiers.palettized, {}),
        (export_tiers.light_palettes, {"logits": "last"}),
        (export_tiers.blockwise, {"logits": "last"}),
        (export_tiers.coarse, {"decompose_attention": True}),
    ],
)
def test_every_format_and_option(write, options, tmp_path):
    model, _ = write(tmp_path / "m")
    assert_close(models.expected(model, IDS), exported(tmp_path / "m", tmp_path / "b", **options))


def test_the_contract_of_the_engine(tmp_path):
    import coreai.authoring as ai

    async def described():
        async with ai.AIModelAsset.load(tmp_path / "x.aimodel").executable() as model:
            found = model.load_function("main").desc
            arrays = [found.input_descriptor(name) for name in found.input_names]
            arrays += [found.output_descriptor(name) for name in found.output_names]
            arrays += [found.state_descriptor(name) for name in found.state_names]
            names = [*found.input_names, *found.output_names, *found.state_names]
            pairs = zip(names, arrays, strict=True)
            return [(name, str(a.dtype), [max(n, -1) for n in a.shape]) for name, a in pairs]

    _, bundle = tiny_bundle(tmp_path, "lfm2", logits="last")
    write_asset(bundle, tmp_path / "x.aimodel")
    assert asyncio.run(described()) == [
        ("input_ids", "int32", [1, -1]),
        ("position_ids", "int32", [1, -1]),
        ("logits", "float16", [1, -1, models.VOCAB]),
        ("keyCache", "float16", [1, 1, 2, -1, 32]),
        ("valueCache", "float16", [1, 1, 2, -1, 32]),
        ("convState", "float16", [2, 1, 2, 64]),
    ]
    graph = str(translate(coreml_run.open_package(bundle)))
    assert graph.count("write_handle %arg4") == 1  # for its two layers of convolution


def test_norms_rope_and_attention_are_composite_ops(llama):
    graph = str(translate(coreml_run.open_package(llama[1])))
    called = Counter(re.findall(r"invoke @(\w+)_\d+", graph))
    assert called == {"rms_norm": 5, "rope": 4, "scaled_dot_product_attention": 2}
    (attention,) = (line for line in graph.splitlines() if '<"scaled_dot' in line)
    assert "is_causal = true" in attention and "attn_mask" not in attention
    assert 'tensor<1x2x?x16xf16> {coreai.name = "key"}' in attention  # not repeated for 4 queries


def test_what_only_looks_like_a_composite_stays_as_it_is(llama):
    function = coreml_run.open_package(llama[1]).function()
    cos = next(op for op in function.block.ops if op.type == "gather" and "layers" in op.name)
    ops = []
    for op in function.block.ops:
        if op.type == "gather" and "layers" in op.name:
            op = with_inputs(op, x=cos.input("x"))  # cosines in place of the sines
        elif op.type == "layer_norm":
            op = with_inputs(op, beta=op.input("gamma"))
        ops.append(op)
    assert {"rope", "rms_norm"} <= {op.type for op in fuse(function).block.ops}
    assert not {"rope", "rms_norm"} & {op.type for op in fuse(with_ops(function, ops)).block.ops}


@pytest.mark.skipif(
    int(platform.mac_ver()[0].split(".")[0] or 0) < 27, reason="macOS 27 has Core AI itself"
)
def test_the_asset_as_saved_on_the_runtime_of_the_system(llama, tmp_path, monkeypatch):
    (model, bundle), asset = llama, tmp_path / "x.aimodel"
    write_asset(bundle, asset)
    monkeypatch.delenv("USE_LOCAL_COREAI")
    request = ("coreml_to_coreai.translating.running:run_asset", (asset, [decoding(bundle, IDS)]))
    printed = subprocess.check_output(
        [sys.executable, "-m", "coreml_to_coreai.child"], input=pickle.dumps(request)
    )
    found = logits_of(pickle.loads(printed)[0])
    assert np.mean(models.kl(models.expected(model, IDS), found)) < 0.01
