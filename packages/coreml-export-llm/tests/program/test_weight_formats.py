"""Compression while exporting, and checkpoints that are already quantized."""

import copy
import json

import export_calls as calls
import export_models as models
import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

import coreml_run
from coreml_export_llm.program.compression import round_int4, round_int8

IDS = models.tokens(40)


def compressed(bundle):
    """Each compressed constant's parts as stored, by name."""
    ops = coreml_run.open_package(bundle).function().block.ops
    return {
        op.name: {key: op.input(key).array() for key in op.inputs} | {"op": op.type}
        for op in ops
        if op.type.startswith("constexpr_")
    }


def quantize(folder, kind, *, table=False, scale_type=torch.float16, zero_point=0):
    """Rewrite a checkpoint in torchao-ckpt's layout, with integers that rounding would not give.

    Returns the dequantized weights, and each module's integers, scales and zero points.
    """
    random = torch.Generator().manual_seed(0)
    tensors = load_file(folder / "model.safetensors")
    metadata, dense, parts = {"format": "pt"}, {}, {}
    for name, weight in list(tensors.items()):
        is_table = "embed_tokens" in name
        if weight.ndim != 2 or (is_table and not table):
            continue
        rows, columns = weight.shape
        own = "int8" if is_table else kind
        shape = (rows, columns // 32 if own == "int4" else 1)
        scale = (torch.rand(shape, generator=random) + 1) * (0.02 if own == "int4" else 0.001)
        scale = scale.to(scale_type)
        zero = torch.full(shape, zero_point, dtype=torch.int8)
        data = stored = torch.randint(-128, 100, weight.shape, generator=random, dtype=torch.int8)
        record = {"int8": "Int8Tensor", "int4": "PortableInt4Tensor", "float8": "Float8Tensor"}[own]
        if own == "int4":
            data = torch.randint(1, 15, weight.shape, generator=random, dtype=torch.uint8)
            zero = torch.randint(6, 10, shape, generator=random, dtype=torch.uint8)
            stored = data[:, 0::2] | data[:, 1::2] << 4
        elif own == "float8":
            data = stored = (weight * 600).clamp(-448, 448).to(torch.float8_e4m3fn)
        module = name.removesuffix(".weight")
        del tensors[name]
        tensors[f"{module}._weight_qdata"] = stored
        tensors[f"{module}._weight_scale"] = scale if own == "int4" else scale.float()
        if own != "float8":
            tensors[f"{module}._weight_zero_point"] = zero
        metadata[name] = json.dumps(
            {
                "_type": record,
                "_data": {"block_size": [1, columns // shape[1]]},
                "_tensor_data_names": ["qdata", "scale", *["zero_point"] * (own != "float8")],
            }
        )
        groups = data.float().view(*shape, -1) - zero[..., None]
        dense[name] = (groups * scale.float()[..., None]).view(rows, columns)
        parts[module.removeprefix("model.").replace(".", "_") + "_weight"] = (data, scale, zero)
    save_file(tensors, folder / "model.safetensors", metadata)
    models.edit_config(folder, quantization_config={"quant_method": "torchao"})
    return dense, parts


def with_weights(model, weights):
    model = copy.deepcopy(model)
    model.load_state_dict(weights, strict=False)
    return model


@pytest.mark.parametrize("interface", ["stateful", "logits"])
@pytest.mark.parametrize(("kind", "zero_point"), [("int8", 0), ("int8", -3), ("int4", 0)])
def test_integers_and_scales_arrive_intact(run, editable, llama_model, kind, zero_point, interface):
    dense, parts = quantize(editable, kind, table=True, zero_point=zero_point)
    manifest = run("export", editable, "-o", "b", "--interface", interface, "--context", 48).json
    stored = compressed("b")
    assert stored.keys() == parts.keys()
    for name, (data, scale, zero) in parts.items():
        got = stored[name]
        np.testing.assert_array_equal(got.get("data", got.get("quantized_data")), data)
        np.testing.assert_array_equal(got["scale"].ravel(), scale.ravel())
        assert (np.ravel(got.get("offset", got.get("zero_point", 0))) == zero.numpy().ravel()).all()
    assert manifest["results"]["matrices_carried_over"] == 15
    assert manifest["options"]["weights"] == kind
    # The reference is the dequantized checkpoint, so float16's limit applies.
    assert manifest["checks"][0]["limit"] == 0.005 and manifest["checks"][0]["value"] < 2e-4
    package = coreml_run.load("b")
    got = (
        calls.padded(package, IDS, 2)
        if interface == "logits"
        else calls.stateful(package, IDS, [39, 1])
    )
    assert models.kl(models.expected(with_weights(llama_model, dense), IDS), got).mean() < 2e-4


def test_a_plain_table_becomes_int8_with_a_notice_unless_kept(run, editable):
    quantize(editable, "int4")
    done = run("export", editable, "-o", "a", "--no-verify")
    assert done.json["results"]["matrices"] == {"int4": 14, "int8": 1}
    assert "--embedding-weights fp16 keeps it" in done.err
    done = run("export", editable, "-o", "b", "--no-verify", "--embedding-weights", "fp16")
    assert done.json["results"]["matrices"] == {"int4": 14, "fp16": 1}


def test_an_int8_checkpoint_keeps_its_plain_table_unless_asked(run, editable):
    quantize(editable, "int8")
    results = [
        run("export", editable, "-o", "b", "--no-verify", "--force", *flags).json["results"]
        for flags in ((), ("--weights", "int8"))
    ]
    assert [r["matrices"] for r in results] == [{"int8": 14, "fp16": 1}, {"int8": 15}]
    assert [r["matrices_carried_over"] for r in results] == [14, 14]


def test_an_int4_head_and_int4_gates_are_kept_or_converted_as_asked(run, tmp_path):
    folder = models.save(models.make_model("qwen3.5"), tmp_path / "m")
    _, parts = quantize(folder, "int4", table=True)
    flags = ("--interface", "logits", "--context", 16)
    kept = run("export", folder, "-o", "a", *flags).json["results"]
    assert kept["matrices_carried_over"] == len(parts) and "lm_head_weight" in parts
    converted = run("export", folder, "-o", "b", *flags, "--weights", "int8").json["results"]
    assert converted["minimum_os"] == "iOS17"
    assert converted["matrices"] == {"int8": len(parts) - 4, "fp16": 4}


def test_scales_that_float16_cannot_hold_are_reported(run, editable):
    quantize(editable, "int8", table=True, scale_type=torch.float32)
    done = run("export", editable, "-o", "b", "--no-verify")
    assert done.json["results"]["matrices_with_rounded_scales"] == 15
    assert "rounded" in done.err


@pytest.mark.parametrize(("kind", "flags"), [("float8", ()), ("int4", ("--weights", "fp16"))])
def test_dequantizing_gives_a_notice(run, editable, llama_model, kind, flags):
    dense, _ = quantize(editable, kind)
    done = run("export", editable, "-o", "b", "--context", 48, *flags)
    assert f"14 {kind} matrices are dequantized" in done.err and not compressed("b")
    got = calls.stateful(coreml_run.load("b"), IDS, [40])
    assert models.kl(models.expected(with_weights(llama_model, dense), IDS), got).mean() < 2e-4


def test_unknown_quantized_formats_are_refused_by_name(run, editable):
    quantize(editable, "int4")
    file = editable / "model.safetensors"
    tensors = {name: tensor.clone() for name, tensor in load_file(file).items()}
    save_file(
        tensors,
        file,
        {n.replace("_weight_qdata", "weight"): '{"_type": "NF4Tensor"}' for n in tensors},
    )
    run("export", editable, "-o", "b").refused("_proj", "NF4Tensor")
    save_file(tensors, file, {"torchao_ckpt_json": '{"format_version": 2}'})
    run("export", editable, "-o", "b").refused("format_version 2", "upgrade")
    models.edit_config(editable, quantization_config={"quant_method": "awq"})
    run("export", editable, "-o", "b").refused("AWQ")


@pytest.mark.parametrize("name", ["llama", "gpt2", "phi3", "qwen3.5"])
@pytest.mark.parametrize(("weights", "limit"), [("int8", 0.05), ("int4", 0.75)])
def test_the_loss_of_compression_is_measured(run, name, weights, limit, tmp_path):
    model = models.make_model(name)
    model.get_input_embeddings().weight.data[1, 5] = 4
    folder = models.save(model, tmp_path / "m")
    manifest = run("export", folder, "-o", "b", "--context", 48, "--weights", weights).json
    check, error = manifest["checks"][0], manifest["results"]["weight_error"]
    assert check["limit"] == limit and limit / 2000 < check["value"] < limit
    # Uniform rounding of normal values: a step of about 2.6 / 127, or 4.1 / 15, over sqrt(12).
    assert error == pytest.approx(0.006 if weights == "int8" else 0.07, rel=0.3)
    assert not any("in_proj_a" in key or "in_proj_b" in key for key in compressed("b"))


@pytest.mark.parametrize("name", ["llama", "gpt2"])
def test_calib_makes_int4_lose_less(run, name, tmp_path):
    model = models.make_model(name)
    folder = models.save(model, tmp_path / "m")
    few = np.random.default_rng(0).integers(3, 12, (9, 40)).tolist()  # so inputs are correlated
    (tmp_path / "rows").write_text("".join(json.dumps({"input_ids": r}) + "\n" for r in few[1:]))

    def loss(bundle, *flags):
        flags = ("--weights", "int4", "--context", 48, "--no-verify", *flags)
        results = run("export", folder, "-o", bundle, *flags).json["results"]
        got = calls.stateful(coreml_run.load(bundle), few[0], [40])
        return models.kl(models.expected(model, few[0]), got).mean(), results

    (plain, before), (calibrated, after) = loss("a"), loss("b", "--calib", "rows", "--samples", 0)
    assert calibrated < 0.6 * plain
    assert (before["matrices_calibrated"], after["matrices_carried_over"]) == (0, 0)
    assert after["matrices_calibrated"] == after["matrices"]["int4"]
    assert len(list((tmp_path / "a").iterdir())) == len(list((tmp_path / "b").iterdir()))


def test_a_tied_table_is_one_int8_constant_and_rope_tables_stay_float(run, llama):
    run("export", llama, "-o", "b", "--weights", "int4", "--no-verify")
    stored = compressed("b")
    assert len(stored) == 15 and stored["embed_tokens_weight"]["data"].dtype == np.int8
    ops = calls.operations(coreml_run.load("b"))
    assert [op.type for op in ops if "embed_tokens_weight" in op.reads()] == ["gather", "linear"]
    run(
        "export",
        llama,
        "-o",
        "c",
        "--weights",
        "int4",
        "--embedding-weights",
        "int4",
        "--no-verify",
    )
    assert compressed("c")["embed_tokens_weight"]["scale"].shape == (models.VOCAB, 2)


def test_int4_raises_the_target_of_logits(run, llama):
    flags = ("--interface", "logits", "--no-verify", "--weights")
    assert run("export", llama, "-o", "a", *flags, "int8").json["results"]["minimum_os"] == "iOS17"
    assert {part["op"] for part in compressed("a").values()} == {"constexpr_affine_dequantize"}
    done = run("export", llama, "-o", "b", *flags, "int4")
    assert "iOS 18" in done.err and "Rounding moved weights by" in done.err
    assert [coreml_run.open_package(p).spec.specificationVersion for p in "ab"] == [8, 9]


def test_a_width_that_the_group_does_not_divide_is_not_skipped_silently(run, llama):
    done = run("export", llama, "-o", "b", "--weights", "int4", "--group-size", 64, "--no-verify")
    assert done.json["results"]["matrices"] == {"int4": 12, "int8": 3}
    assert "down_proj" in done.err
    done = run("export", llama, "-o", "c", "--weights", "int4", "--group-size", 48)
    done.refused("groups of 48", "4, 8, 16, 32")


def test_rounding_stays_within_half_a_step():
    values = np.random.default_rng(0).normal(size=(6, 64)).astype(np.float32)
    values[0], values[1], values[2], values[3, 0] = 0, 1e-7 * values[1], abs(values[2]) + 5, 6e4
    data, scale = round_int8(values)
    step = scale.astype(np.float64)
    assert (abs(data * step - values) <= 0.5001 * step).all() and (step > 0).all()
    data, scale, zero = round_int4(values, 16)
    step = scale.astype(np.float64).repeat(16, 1)
    assert (abs((data - zero.repeat(16, 1).astype(float)) * step - values) <= 0.5001 * step).all()
    assert data.max() == 15 and zero.max() <= 15
