"""Each family's own arithmetic, at several lengths, against transformers and through `quantize`."""

import numpy as np
import pytest
import torch
from w8a8_encoders import CLASSES, TRAITS, checkpoint, edit, edit_tensors, sentence_transformer
from w8a8_models import write_rows

from coreml_run import Model, compare_with_checkpoint, multiply_adds, open_package, run_row
from coreml_w8a8 import Policy, convert, quantize
from manifest_common import CheckFailed, ToolError

IDS = [5, 9, 70, 3, 44, 8, 21, 60, 17, 33, 2, 51]
RARE = 4321
HEADS = [
    (family, task)
    for family in TRAITS
    for task in CLASSES
    if task != "embed" and (family, task) != ("nomic_bert", "answer")
]


@pytest.fixture(scope="module")
def calib(tmp_path_factory):
    random = np.random.default_rng(0)
    rows = [random.integers(3, 80, 5 + index % 8).tolist() for index in range(20)]
    return write_rows(tmp_path_factory.mktemp("rows") / "rows.jsonl", rows)


def predict(package, ids, length):
    """One call, padded with an id that is not the pad token."""
    model, padding = Model(package), length - len(ids)
    inputs = {
        "input_ids": [[*ids, *[7] * padding]],
        "attention_mask": [[1] * len(ids) + [0] * padding],
    }
    if "token_type_ids" in model.function.inputs:
        inputs["token_type_ids"] = [[0] * length]
    return model.predict(inputs)


def weight_bytes(package):
    return next(package.rglob("weight.bin")).stat().st_size


@pytest.mark.parametrize("family", [*TRAITS, "mpnet"])
def test_every_length_gives_what_transformers_gives_and_is_quantized(tmp_path, out, calib, family):
    model = checkpoint(tmp_path / "model", family)
    half = tmp_path / "half.mlpackage"
    manifest = convert(tmp_path / "model", half, seq_len="16,6,12")
    assert list(manifest.results["fidelity"]["lengths"]) == ["6", "12", "16"]
    for count, length in ((4, 6), (4, 16), (12, 12), (11, 16)):
        with torch.no_grad():
            expected = model(torch.tensor([IDS[:count]]))[0][0].mean(0)
        found = predict(half, IDS[:count], length)["embedding"][0]
        np.testing.assert_allclose(found, expected, atol=0.02, rtol=0.005)

    results = quantize(half, out, calib, Policy(recipe="minmax", min_cosine=0.99)).results
    assert results["int8_share"] > 0.9
    assert min(each["cosine"] for each in results["fidelity"]["lengths"].values()) > 0.99
    function = open_package(out).function()
    assert {f.shapes for f in function.inputs.values()} == {((1, 16), (1, 6), (1, 12))}
    assert function.opset == 18 and "shape" not in {op.type for op in function.block.ops}


@pytest.mark.parametrize(("family", "task"), [*HEADS, ("distilbert", "answer")])
def test_each_head_gives_what_transformers_gives(tmp_path, out, family, task):
    model = checkpoint(tmp_path / "model", family, task)
    assert convert(tmp_path / "model", out, seq_len=14, verify=False).options["task"] == task
    with torch.no_grad():
        expected = model(torch.tensor([IDS]))
    found = predict(out, IDS, 14)
    assert list(found) == list(expected)
    for name, values in expected.items():
        np.testing.assert_allclose(found[name][0, : values.shape[1]], values[0], atol=0.03)


def test_an_answer_is_judged_over_tokens_and_never_falls_on_padding(tmp_path, out, calib):
    checkpoint(folder := tmp_path / "model", task="answer")
    half = tmp_path / "half.mlpackage"
    converted = convert(folder, half, seq_len=[8, 16], data=calib)
    assert converted.results["total"]["kl"] < 1e-4
    assert compare_with_checkpoint(folder, half, data=calib).task == "answer"
    assert all(ends[0, 3:].max() < -9000 for ends in predict(half, IDS[:3], 8).values())
    fidelity = quantize(half, out, calib).results["fidelity"]
    assert list(fidelity["outputs"]) == ["start_logits", "end_logits"]
    assert 1e-5 < fidelity["kl"] < 0.02


def test_lengths_and_repeated_layers_store_their_weights_once(tmp_path, out, calib):
    sizes = {}
    for depth, lengths in ((2, 16), (8, "8,12,16")):
        checkpoint(
            folder := tmp_path / f"{depth}", "albert", num_hidden_layers=depth, hidden_size=256
        )
        convert(folder, half := tmp_path / f"{depth}.mlpackage", seq_len=lengths, verify=False)
        sizes[depth] = weight_bytes(half)
    quantize(half, out, calib, Policy(recipe="minmax"), verify=False)
    assert sizes[8] < 1.1 * sizes[2] and weight_bytes(out) < 0.6 * sizes[2]


def test_the_work_of_several_lengths_is_counted_at_the_longest(tmp_path, out):
    checkpoint(tmp_path / "model", task="classify")
    counts = []
    for lengths in ([16], [8, 16]):
        convert(tmp_path / "model", out, seq_len=lengths, verify=False, force=True)
        counts.append([product.count for product in multiply_adds(out)])
    assert counts[0] == counts[1]


def test_a_fault_at_one_length_fails_both_checks(tmp_path, out, calib, monkeypatch):
    checkpoint(folder := tmp_path / "model")
    convert(folder, half := tmp_path / "half.mlpackage", seq_len=[12, 20])
    run = Model.run

    def faulty(self, inputs, *args, **kwargs):
        ids = inputs["input_ids"]
        if ids.shape[1] == 20 and self.package.path != half:  # no row of `calib` is that long
            inputs = {**inputs, "input_ids": ids // 2}
        return run(self, inputs, *args, **kwargs)

    monkeypatch.setattr(Model, "run", faulty)
    with pytest.raises(CheckFailed, match="failed: cosine"):
        convert(folder, out, seq_len=[12, 20], data=calib)
    with pytest.raises(CheckFailed, match="any_length"):
        quantize(half, out, calib, Policy(recipe="minmax", min_cosine=0.99), force=True)


@pytest.mark.parametrize(
    ("family", "modules"),
    [
        ("modernbert", "mlp.Wi"),
        ("nomic_bert", "up_proj|gate_proj"),
        ("bert", "intermediate.dense|0.output.dense"),
    ],
)
def test_values_past_float16_are_held_at_a_smaller_scale(tmp_path, out, family, modules):
    model = checkpoint(folder := tmp_path / "model", family)
    with torch.no_grad():
        for name, module in model.named_modules():
            if name.endswith(tuple(modules.split("|"))):
                module.weight *= 400
        model.save_pretrained(folder)
        peaks = []
        for module in model.modules():
            if isinstance(module, torch.nn.Linear):
                module.register_forward_hook(lambda _, __, y: peaks.append(y.abs().max()))
        expected = model(torch.tensor([IDS]))[0][0].mean(0)
    assert max(peaks) > 65504
    convert(folder, out, seq_len=16)
    np.testing.assert_allclose(run_row(Model(out), IDS), expected, atol=0.02)


def test_a_value_that_cannot_be_rescaled_is_refused(tmp_path, out):
    model = checkpoint(folder := tmp_path / "model")
    model.encoder.layer[1].intermediate.dense.weight.data *= 50000
    model.save_pretrained(folder)
    with pytest.raises(ToolError, match=r"intermediate\.dense computes .* 65,504"):
        convert(folder, out, verify=False)


@pytest.mark.parametrize(("family", "flag"), [("qwen3", "data"), ("nomic_bert", "calib")])
def test_one_token_of_the_users_rows_sets_the_room(tmp_path, out, family, flag):
    model = checkpoint(folder := tmp_path / "model", family, vocab_size=5000)
    table, layer = model.get_input_embeddings().weight, model.layers[0]
    with torch.no_grad():  # only that token has channel 7, which one unit of the MLP reads
        table[:, 7], table[RARE] = 0, 30 * torch.eye(48)[7]
        layer.self_attn.o_proj.weight.mul_(0.01)
        for module in (layer.mlp.gate_proj, layer.mlp.up_proj):
            module.weight[0] = 10 * torch.eye(48)[7]
        layer.mlp.down_proj.weight[:, 0] = 40 * torch.eye(48)[9]
        expected = model(torch.tensor([[5, RARE]]))[0][0].mean(0)
    model.save_pretrained(folder)
    sentence_transformer(folder, {})
    convert(folder, out, seq_len=8, verify=False)
    assert not np.isfinite(predict(out, [5, RARE], 8)["embedding"]).all()

    rows = write_rows(tmp_path / "rows.jsonl", [*[IDS[:3]] * 20, [*IDS * 6, 5, 9, RARE], IDS[:3]])
    convert(folder, out, seq_len=8, force=True, **{flag: rows})
    np.testing.assert_allclose(predict(out, [5, RARE], 8)["embedding"][0], expected, atol=0.05)


@pytest.mark.parametrize(
    ("family", "changes", "words"),
    [
        ("nomic_bert", {"rotary_emb_interleaved": True}, "rotary_emb_interleaved=True"),
        ("nomic_bert", {"moe_every_n_layers": 2}, "moe_every_n_layers=2"),
        ("nomic_bert", {"rotary_emb_base": 10000}, "rotary_emb_base=10000, but .* rope_theta"),
        ("nomic_bert", {"n_head": 2}, "n_head=2, but .* num_attention_heads"),
        ("nomic_bert", {"rotary_scaling_factor": 2, "max_trained_positions": 8}, "rotary_scaling"),
        ("modernbert", {"classifier_activation": "mish"}, "classifier_activation='mish'"),
        ("modernbert", {"rope_scaling": {"rope_type": "longrope"}}, "rope_scaling"),
        ("deberta-v3", {"conv_kernel_size": 2}, "conv_kernel_size=2"),
        ("electra", {"position_embedding_type": "relative_key"}, "relative_key"),
    ],
)
def test_arithmetic_that_is_not_applied_is_refused_by_name(tmp_path, out, family, changes, words):
    checkpoint(tmp_path / "model", family)
    edit(tmp_path / "model/config.json", **changes)
    with pytest.raises(ToolError, match=words):
        convert(tmp_path / "model", out)


@pytest.mark.parametrize(
    ("family", "config", "tensor"),
    [
        (
            "nomic_bert",
            {"auto_map": {"AutoModel": "nomic.Model"}, "n_embd": 48, "rotary_scaling_factor": 2},
            "cls.predictions.bias",
        ),
        ("deberta-v3", {}, "deberta.embeddings.position_embeddings.weight"),
        ("albert", {}, "predictions.bias"),
    ],
)
def test_what_published_checkpoints_carry_is_accepted(tmp_path, out, family, config, tensor):
    checkpoint(folder := tmp_path / "model", family)
    edit(folder / "config.json", **config)
    edit_tensors(folder, lambda old: old | {tensor: torch.ones(80)})
    assert convert(folder, out).checks[0].passed
