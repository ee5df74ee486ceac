"""torchao-ckpt's byte budget against the packages that coreml-export-llm really writes."""

import json
import shutil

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
from torchao_ckpt.selection.shapes import parts_of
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


def blank_checkpoint(case, folder, target, kind="palette", context=None):
    family, own = CASES[case]
    model = models.make_model(family, **LONG, **own)
    if case == "large key bias":
        model.model.layers[1].self_attn.k_proj.bias.data[0] = 100
    checkpoint = open_checkpoint(models.save(model, folder / "m"))
    recipe = Recipe(kind, bits=4, target=target)
    skeleton = find_skeleton(checkpoint)
    plan = make_plan(checkpoint, skeleton, recipe, None, 2**30, True)
    budget = Budget(plan, recipe, BundleSize(skeleton, plan, target != "gpu", context))
    menus = {part: shape.choices(part[1]) for part, shape in parts_of(budget.shapes).items()}
    plan = budget.with_choices(
        {p: each[-n % len(each)] for n, (p, each) in enumerate(menus.items())}
    )
    write_blank(plan, folder / "m", folder / "q")
    return budget, plan


@pytest.mark.parametrize(
    ("case", "kind", "context"),
    [
        *((case, "palette", None) for case in CASES),
        *((case, "blockwise", 4096) for case in ("gpt2", "deep", "mixed table", "large key bias")),
    ],
)
def test_the_bound_is_true_and_close(case, kind, context, tmp_path, monkeypatch):
    monkeypatch.setattr(exporting, "choose_scales", rescale_everything)
    budget, plan = blank_checkpoint(case, tmp_path, "gpu", kind, context)
    options = ExportOptions(context=context, verify=False, compile=False)
    export(tmp_path / "q", tmp_path / "b", options)
    bound = budget.bundle.packages(plan)
    tiers = sum(len(layout.tiers) for layout in plan.layouts.values())
    assert 0 <= bound - package_bytes(tmp_path / "b") < ALLOWANCE * tiers


@pytest.mark.parametrize("case", ["olmo3", "deep", "untied table", "wide head"])
def test_a_budget_for_the_neural_engine_bounds_the_anemll_bundle(case, tmp_path, monkeypatch):
    monkeypatch.setattr(exporting, "choose_scales", rescale_everything)
    budget, plan = blank_checkpoint(case, tmp_path, "neural-engine")
    bound = budget.size(plan)
    options = ExportOptions("anemll", verify=False, compile=False, max_bytes=bound)
    size = export(tmp_path / "q", tmp_path / "b", options).output.bytes
    assert 0 <= bound - size < 700_000  # the stateful bundle's RoPE tables and Swift, and the graph


def computing_ops(checkpoint, bundle):
    export(checkpoint, bundle, ExportOptions(verify=False, compile=False))
    ops = calls.operations(coreml_run.load(bundle))
    return sum(not op.type.startswith("const") for op in ops)


@pytest.mark.parametrize(("family", "depth"), [("gpt2", 2), ("gpt2", 4), ("qwen3", 5)])
def test_blockwise_adds_at_most_an_op_a_linear_to_a_shallow_model(family, depth, tmp_path):
    model = models.make_model(family, vocab_size=9000, hidden_size=128, num_hidden_layers=depth)
    checkpoint = open_checkpoint(models.save(model, tmp_path / "m"))
    recipe, skeleton = Recipe("blockwise"), find_skeleton(checkpoint)
    plan = make_plan(checkpoint, skeleton, recipe, None, 2**30, True)
    budget = Budget(plan, recipe, BundleSize(skeleton, plan, False, None), limit=2**30)
    # At their worst: neighbouring parts of a table want unlike precisions, and all else a split.
    losses = {}
    for (name, number), shape in parts_of(budget.shapes).items():
        choices = shape.choices(number)
        wanted = choices[(number - 1) % len(choices) if shape.is_table else -1]
        losses[name, number] = {choice: float(choice != wanted) for choice in choices}
    write_blank(budget.choose(losses), tmp_path / "m", tmp_path / "q")
    plain, ops = (computing_ops(tmp_path / name, tmp_path / f"{name}-bundle") for name in "mq")
    assert 0 < ops - plain <= sum(not shape.is_table for shape in budget.shapes) < 0.15 * plain


def write_rows(path):
    path.write_text("".join(json.dumps({"input_ids": models.tokens(32, n)}) + "\n" for n in (1, 2)))
    return path


@pytest.mark.parametrize("interface", ["stateful", "anemll"])
def test_a_coarse_models_zip_nearly_fills_its_download(interface, tmp_path):
    sizes = {"vocab_size": 9000, "intermediate_size": 2048, "tie_word_embeddings": True}
    source = models.save(models.make_model("llama", **LONG, **sizes), tmp_path / "m")
    target = "gpu" if interface == "stateful" else "neural-engine"
    recipe = Recipe("int8-coarse", target=target, samples=0)
    asked = {"calib": write_rows(tmp_path / "rows.jsonl"), "context": 64, "max_total_kl": "none"}
    limit = torchao_ckpt.plan_quantization(
        source, recipe, max_download="1GB", **asked
    ).smallest_bytes
    limit += 200_000
    torchao_ckpt.quantize_checkpoint(source, tmp_path / "q", recipe, max_download=limit, **asked)
    options = ExportOptions(interface, context=64, verify=False, compile=False, zip=True)
    export(tmp_path / "q", tmp_path / "b", options)
    assert 0.8 * limit < (tmp_path / "b.zip").stat().st_size <= limit


@pytest.mark.parametrize(
    ("family", "kind", "target"),
    [
        ("gpt2", "palette", "gpu"),
        ("gpt2", "blockwise", "gpu"),
        ("qwen3.5", "palette", "neural-engine"),
    ],
)
def test_a_quantized_model_exports_within_its_budget_and_unchanged(family, kind, target, tmp_path):
    model = models.make_model(family)
    source = models.save(model, tmp_path / "m")
    recipe = Recipe(kind, target=target, samples=0)
    asked = {"calib": write_rows(tmp_path / "rows.jsonl"), "max_bytes": "1GB"}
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
