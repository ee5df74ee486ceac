"""torchao-ckpt's byte budget against the packages that coreml-export-llm really writes."""

import json
import shutil
from itertools import cycle

import export_calls as calls
import export_models as models
import numpy as np
import pytest
import torch

import coreml_run
import torchao_ckpt
from coreml_export_llm import ExportOptions, export
from coreml_export_llm.commands import exporting
from coreml_export_llm.network.rescaling import Scales
from manifest_common import open_checkpoint
from manifest_common.model.headers import encode_header
from torchao_ckpt.selection.recipe import Recipe
from torchao_ckpt.streaming.budget import Budget
from torchao_ckpt.streaming.file_plan import find_skeleton, make_plan
from torchao_ckpt.streaming.package_size import ALLOWANCE, BundleSize

LONG = {"max_position_embeddings": 4096}
LONGROPE = {"rope_type": "longrope", "short_factor": [1.0] * 6, "long_factor": [2.0] * 6}
CASES = {
    **{family: (family, {}) for family in models.FAMILIES},
    "longrope": ("phi3", {"rope_scaling": LONGROPE, "original_max_position_embeddings": 20}),
    "tied and fused": ("phi3", {"tie_word_embeddings": True}),
    "deep and fused": ("phi3", {"num_hidden_layers": 12}),
    "deep": ("gemma3", {"num_hidden_layers": 12, "layer_types": models.ALTERNATING * 6}),
    "large key bias": ("qwen2", {}),
    "mixed table": ("llama", {"vocab_size": 9000}),
    "wide head": ("llama", {"vocab_size": 70_000}),
    "untied table": ("qwen3", {"vocab_size": 9000}),
}


def package_bytes(bundle):
    return sum(file.stat().st_size for file in bundle.glob("*.mlpackage/**/*") if file.is_file())


def write_blank(plan, source, folder):
    """The planned checkpoint with no rounding done. No two scales are alike, or would be shared."""
    shutil.copytree(source, folder)
    (folder / "config.json").write_text(json.dumps(plan.config))
    original, random = open_checkpoint(source).tensors, np.random.default_rng(0)
    ((name, specs),) = plan.shards.items()
    with (folder / name).open("wb") as file:
        file.write(encode_header(specs, plan.metadata))
        for spec in specs:
            if stored := original.get(spec.name):
                file.write(np.fromfile(stored.file, np.uint8, spec.nbytes, offset=stored.offset))
            elif spec.dtype == "I32":
                file.write(random.permutation(spec.numel).astype(np.int32))
            elif spec.dtype == "F16":
                file.write(random.uniform(0.01, 0.1, spec.numel).astype(np.float16))
            else:
                file.write(bytes(spec.nbytes))


def rescale_everything(arch, peaks, engine):
    return [Scales(2.0 ** -(1 + n % 2), 2.0**-n, not engine) for n in range(2 * len(arch.layers))]


def blank_checkpoint(case, folder, target, widths):
    family, own = CASES[case]
    model = models.make_model(family, **LONG, **own)
    if case == "large key bias":
        model.model.layers[1].self_attn.k_proj.bias.data[0] = 100
    checkpoint = open_checkpoint(models.save(model, folder / "m"))
    recipe = Recipe("palette", bits=4, target=target)
    skeleton = find_skeleton(checkpoint)
    budget = Budget(
        skeleton, make_plan(checkpoint, skeleton, recipe, None, 2**30, True), recipe, None
    )
    plan = budget.with_widths(dict(zip(budget.narrowest, cycle(widths))))
    write_blank(plan, folder / "m", folder / "q")
    return skeleton, budget, plan


@pytest.mark.parametrize("case", CASES)
def test_the_bound_is_true_and_close(case, tmp_path, monkeypatch):
    monkeypatch.setattr(exporting, "choose_scales", rescale_everything)
    skeleton, _, plan = blank_checkpoint(case, tmp_path, "gpu", (8, 6, 4, 3))
    export(tmp_path / "q", tmp_path / "b", ExportOptions(verify=False, compile=False))
    bound = BundleSize(skeleton, plan, engine=False).packages(plan)
    tiers = sum(len(layout.tiers) for layout in plan.palettes.values())
    assert 0 <= bound - package_bytes(tmp_path / "b") < ALLOWANCE * tiers


@pytest.mark.parametrize("case", ["olmo3", "deep", "untied table", "wide head"])
def test_a_budget_for_the_neural_engine_bounds_the_anemll_bundle(case, tmp_path, monkeypatch):
    monkeypatch.setattr(exporting, "choose_scales", rescale_everything)
    _, budget, plan = blank_checkpoint(case, tmp_path, "neural-engine", (8, 6, 4))
    bound = budget.size(plan)
    options = ExportOptions("anemll", verify=False, compile=False, max_bytes=bound)
    size = export(tmp_path / "q", tmp_path / "b", options).output.bytes
    assert 0 <= bound - size < 600_000  # the stateful bundle's longer RoPE tables, and the graph


@pytest.mark.parametrize(("family", "target"), [("gpt2", "gpu"), ("qwen3.5", "neural-engine")])
def test_a_quantized_model_exports_within_its_budget_and_unchanged(family, target, tmp_path):
    model = models.make_model(family)
    source = models.save(model, tmp_path / "m")
    recipe = Recipe("palette", target=target, samples=0)
    rows = tmp_path / "rows.jsonl"
    rows.write_text("".join(json.dumps({"input_ids": models.tokens(32, n)}) + "\n" for n in (1, 2)))
    asked = {"calib": rows, "max_bytes": "1GB"}
    limit = torchao_ckpt.plan_quantization(source, recipe, **asked).smallest_bytes + 20_000
    asked["max_bytes"] = str(limit)
    torchao_ckpt.quantize_checkpoint(source, tmp_path / "q", recipe, max_total_kl="none", **asked)
    export(
        tmp_path / "q", tmp_path / "b", ExportOptions(verify=False, compile=False, max_bytes=limit)
    )
    assert sum(f.stat().st_size for f in (tmp_path / "b").rglob("*") if f.is_file()) <= limit

    ids = models.tokens(40)
    loaded = torchao_ckpt.load(tmp_path / "q", dtype=torch.float32)
    found = calls.stateful(coreml_run.load(tmp_path / "b"), ids, [30, 1, 9])
    assert models.kl(models.expected(loaded, ids), found).mean() < 2e-4
