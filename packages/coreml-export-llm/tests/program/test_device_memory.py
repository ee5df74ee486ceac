"""The memory on the device, against the tensors of the saved package's largest call."""

import export_models as models
import numpy as np
import pytest
from export_tiers import palettized

import coreml_run
from ckpt_run.device_memory import Call, Widths, cache_bytes
from coreml_export_llm import ExportOptions, export
from coreml_export_llm.program.interfaces import choose_signature
from coreml_export_llm.source.architecture import read_architecture
from manifest_common.disk.hashing import folder_bytes

IN_THE_CACHE = ("read_state", "slice_update")


def peak_bytes(model, inputs):
    """Of the tensors that are live at once in one call, at 2 bytes a value."""
    sizes = {name: array.size for name, array in inputs.items()}

    def observe(op, name, value):
        if op and not op.type.startswith("const") and op.type not in IN_THE_CACHE:
            sizes[name] = value.numel()

    model.run(inputs, model.make_state(), observe=observe)
    ops = model.function.block.ops
    last_use = {name: at for at, op in enumerate(ops) for name in op.reads()}
    live, peak = set(inputs), 0
    for at, op in enumerate(ops):
        live |= {value.name for value in op.outputs} & sizes.keys()
        peak = max(peak, sum(sizes[name] for name in live))
        live = {name for name in live if name in inputs or last_use.get(name, len(ops)) > at}
    return 2 * peak


def exported(folder, **options):
    options = ExportOptions(verify=False, compile=False, **options)
    manifest = export(folder / "m", folder / "b", options)
    return manifest.results["device_memory"], coreml_run.load(folder / "b")


def stateful_inputs(tokens, context):
    return {
        "inputIds": np.ones((1, tokens), np.int32),
        "causalMask": np.zeros((1, 1, tokens, context), np.float16),
    }


@pytest.mark.parametrize(
    ("family", "fields", "options"),
    [
        ("llama", {"vocab_size": 4000}, {}),
        ("llama", {"vocab_size": 4000}, {"logits": "last", "decompose_attention": True}),
        ("llama", {"intermediate_size": 1024}, {}),
        ("gemma2", {"vocab_size": 4000}, {}),
        ("qwen3.5", {"vocab_size": 4000}, {}),
    ],
    ids=["logits", "scores", "mlp", "capped logits", "running states"],
)
def test_the_cache_is_exact_and_the_buffers_close(family, fields, options, tmp_path):
    models.save(models.make_model(family, **fields), tmp_path / "m")
    told, model = exported(tmp_path, context=128, **options)
    assert told["cache_bytes"] == sum(2 * np.prod(s.shape) for s in model.function.states.values())
    assert told["call_tokens"] == model.function.inputs["inputIds"].largest(1)
    peak = peak_bytes(model, stateful_inputs(told["call_tokens"], 128))
    assert told["buffer_bytes"] == pytest.approx(peak, rel=0.1)


def test_a_head_in_tiers_doubles_the_logits_and_weights_expand_on_the_cpu(tmp_path):
    source, _ = palettized(tmp_path / "m")
    told, model = exported(tmp_path, context=32)
    assert told["buffer_bytes"] == pytest.approx(
        peak_bytes(model, stateful_inputs(32, 32)), rel=0.2
    )
    assert told["cpu_weight_bytes"] == 2 * source.num_parameters()
    stored = folder_bytes(tmp_path / "b/m.mlpackage/Data")
    assert told["weight_bytes"] == pytest.approx(stored, abs=1000)


def test_anemlls_chunks_count_twice(llama_model, tmp_path):
    models.save(llama_model, tmp_path / "m")
    told, _ = exported(tmp_path, interface="anemll", context=128, chunks=2)
    sizes = {part.name: folder_bytes(part / "Data") for part in tmp_path.glob("b/*.mlpackage")}
    loaded = sum(size * (2 if "chunk" in name else 1) for name, size in sizes.items())
    assert told["weight_bytes"] == pytest.approx(loaded, rel=0.01)
    assert (told["cache_bytes"], told["call_tokens"]) == (2 * (4 * 2 * 128 * 32), 64)


@pytest.mark.parametrize("family", models.FAMILIES)
def test_a_config_alone_gives_the_packages_cache_and_call(family):
    """So `torchao-ckpt quantize` tells the same."""
    config = models.make_config(family).to_dict()
    arch, widths = read_architecture(config), Widths.of(config)
    signature = choose_signature(arch, ExportOptions(context=100))
    for name in ("vocab", "hidden", "heads", "head_dim"):
        assert getattr(widths, name) == getattr(arch, name)
    assert arch.shared_mlp <= widths.mlp <= 1.5 * arch.shared_mlp  # LFM2 narrows the stated width
    assert cache_bytes(config, 100) == signature.state_bytes(*signature.states)
    assert Call.of(config, 100) == signature.largest_call


def test_the_dry_run_the_summary_and_the_card_say_that_it_is_computed(
    run, llama, tmp_path, monkeypatch
):
    asked = ("export", llama, "--context", 48, "--weights", "int8")
    planned = run(*asked, "--dry-run").json
    parts = [planned["device_memory"][f"{part}_bytes"] for part in ("weight", "cache", "buffer")]
    assert planned["device_memory_bytes"] == sum(parts)
    monkeypatch.setattr("sys.stdout.isatty", lambda: True)
    dry, summary = run(*asked, "--dry-run").out, run(*asked, "--no-verify", "-o", "b").out
    for text in (dry, summary, (tmp_path / "b/README.md").read_text()):
        assert "computed and not measured" in text and "the largest call, of 48 tokens" in text
