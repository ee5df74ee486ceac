"""Quantized checkpoints are cut with their metadata, or refused."""

import json

import prune_models as models
import pytest
import torch
from prune_files import config_of, edit_config, write_checkpoint
from safetensors.torch import save_file

from ckpt_prune import Selection, measure, plan, prune, validate
from manifest_common import ToolError, open_checkpoint


def test_torchao_checkpoint_loads_in_transformers(tmp_path):
    quantization = pytest.importorskip("torchao.quantization")
    models.save(tmp_path / "float", "mistral")
    settings = models.tf.TorchAoConfig(
        quantization.Int8WeightOnlyConfig(),
        modules_to_not_convert=["lm_head", "model.layers.1.mlp", "model.layers.5.mlp.down_proj"],
    )
    original = models.tf.AutoModelForCausalLM.from_pretrained(
        tmp_path / "float", quantization_config=settings
    )
    original.save_pretrained(tmp_path / "in")
    assert measure(tmp_path / "in").text.parameters == measure(tmp_path / "float").text.parameters
    prune(tmp_path / "in", tmp_path / "out", Selection(drop_layers=[1, 2]), max_shard_size="20KB")
    models.assert_is_cut_of(tmp_path / "out", original.requires_grad_(False), [1, 2])
    skipped = config_of(tmp_path / "out")["quantization_config"]["modules_to_not_convert"]
    assert sorted(skipped) == ["lm_head", "model.layers.3.mlp.down_proj"]


def as_portable_int4(folder, version=1):
    """Give a checkpoint torchao-ckpt's int4 layout. Each scale holds its layer's number."""
    tensors, records = {}, {}
    for name, tensor in models.tensors_of(folder).items():
        if not name.endswith("up_proj.weight"):
            tensors[name], records[name] = tensor, {"_type": "Tensor"}
            continue
        (rows, columns), module = tensor.shape, name.removesuffix(".weight")
        layer = int(name.split("layers.")[1].split(".")[0])
        tensors[f"{module}._weight_qdata"] = torch.zeros(rows, columns // 2, dtype=torch.uint8)
        tensors[f"{module}._weight_scale"] = torch.full((rows, 1), layer, dtype=torch.float16)
        tensors[f"{module}._weight_zero_point"] = torch.zeros(rows, 1, dtype=torch.uint8)
        records[name] = {"_type": "PortableInt4Tensor", "_data": {"block_size": [1, layer]}}
        records[name.replace("language_model.", "")] = records[name] | {"alias_of": name}
    metadata = {name: json.dumps(record) for name, record in records.items()}
    metadata["tensor_names"] = json.dumps(list(records))
    metadata["torchao_ckpt_json"] = json.dumps(
        {
            "format_version": version,
            "backend": "torchao",
            "backend_version": "0.18.0",
            "quantization_type": "int4_weight_only",
            "compute_dtype": "float32",
            "profile": "all",
            "quantized_modules": 8,
        }
    )
    save_file(tensors, folder / "model.safetensors", metadata | {"note": "kept"})
    plain = ["model.visual.merger.linear_fc1", "model.language_model.layers.6.mlp.down_proj"]
    settings = {"quant_method": "torchao", "modules_to_not_convert": plain}
    edit_config(folder, quantization_config=settings)


@pytest.mark.parametrize("keep_vision", [False, True])
def test_portable_int4_with_aliases(keep_vision, tmp_path):
    source, out = tmp_path / "in", tmp_path / "out"
    models.save(source, "qwen3_5")
    parameters = measure(source).text.parameters
    as_portable_int4(source)
    assert measure(source).text.parameters == parameters
    prune(source, out, Selection(drop_layers=[0, 4]), keep_vision=keep_vision, max_shard_size=9000)

    checkpoint = open_checkpoint(out)
    metadata, root = checkpoint.metadata, "model.language_model" if keep_vision else "model"
    assert all(header.metadata == metadata for header in checkpoint.headers.values())
    assert json.loads(metadata["torchao_ckpt_json"])["quantized_modules"] == 6
    listed = json.loads(metadata["tensor_names"])
    assert set(metadata) - set(listed) == {"format", "note", "tensor_names", "torchao_ckpt_json"}
    records = {name: json.loads(metadata[name]) for name in listed}
    aliases = {name: record["alias_of"] for name, record in records.items() if "alias_of" in record}
    assert len(aliases) == 6 * keep_vision
    assert all(target.replace("language_model.", "") == name for name, target in aliases.items())
    for new, old in enumerate([1, 2, 3, 5, 6, 7]):
        module = f"{root}.layers.{new}.mlp.up_proj"
        assert records[f"{module}.weight"]["_data"]["block_size"] == [1, old]
        assert models.tensors_of(out)[f"{module}._weight_scale"].unique().tolist() == [old]
        assert len({t.file for n, t in checkpoint.tensors.items() if n.startswith(module)}) == 1
    assert config_of(out)["quantization_config"]["modules_to_not_convert"] == [
        *["model.visual.merger.linear_fc1"] * keep_vision,
        f"{root}.layers.4.mlp.down_proj",
    ]


def test_newer_format_and_stale_metadata(tmp_path):
    models.save(tmp_path, "qwen3_5")
    as_portable_int4(tmp_path, version=2)
    with pytest.raises(ToolError, match="format_version 2"):
        plan(tmp_path, Selection(layers=4))
    models.edit_tensors(tmp_path, lambda tensors: tensors.update({"extra.weight": torch.ones(1)}))
    assert validate(tmp_path).problems == ["the torchao metadata does not describe extra.weight"]


def test_fp8_scales_follow_their_weights(tmp_path):
    original = models.save(tmp_path / "in", "mistral")

    def to_fp8(tensors):
        for name in [n for n in tensors if n.endswith("_proj.weight") and ".5.mlp" not in n]:
            scale = tensors[name].abs().max() / 448
            tensors[name] = (tensors[name] / scale).to(torch.float8_e4m3fn)
            tensors[f"{name}_scale_inv"] = scale.expand([n // 16 for n in tensors[name].shape]) * 1

    models.edit_tensors(tmp_path / "in", to_fp8)
    settings = {"quant_method": "fp8", "weight_block_size": [16, 16], "dequantize": True}
    settings["modules_to_not_convert"] = ["lm_head", "model.layers.5.mlp"]
    edit_config(tmp_path / "in", quantization_config=settings)
    assert measure(tmp_path / "in").text.parameters == original.num_parameters()
    prune(tmp_path / "in", tmp_path / "out", Selection(drop_layers=[1, 2]))
    models.assert_is_cut_of(tmp_path / "out", models.load(tmp_path / "in"), [1, 2])


@pytest.mark.parametrize(
    ("pattern", "expected"),
    [
        (r"re:model\.layers\.5\.mlp$", [r"re:model\.layers\.4\.mlp$"]),
        ("layers.5", ["layers.4"]),
        ("model.layers.*.mlp.fc2", ["model.layers.*.mlp.fc2"]),
        ("model.layers.1.mlp.*", []),
        ("model.layers.5.mlp.*", None),
        (r"model\.layers\.[0-3]\.mlp", None),
        ("5.mlp.down_proj", None),
    ],
)
def test_module_patterns(pattern, expected, tmp_path):
    settings = {"quant_method": "fp8", "modules_to_not_convert": [pattern]}
    edit_config(write_checkpoint(tmp_path), quantization_config=settings)
    if expected is None:
        with pytest.raises(ToolError, match="cannot be rewritten"):
            plan(tmp_path, Selection(drop_layers=[1]))
    else:
        config = plan(tmp_path, Selection(drop_layers=[1])).config
        assert config["quantization_config"]["modules_to_not_convert"] == expected


@pytest.mark.parametrize("method", ["gptq", "awq", "bitsandbytes", "compressed-tensors"])
def test_other_methods_are_refused_by_name(method, tmp_path):
    edit_config(write_checkpoint(tmp_path), quantization_config={"quant_method": method})
    with pytest.raises(ToolError, match=f"(?i)quantized with {method}"):
        plan(tmp_path, Selection(layers=2))


def test_quantized_model_is_not_scored(tmp_path):
    edit_config(write_checkpoint(tmp_path), quantization_config={"quant_method": "fp8"})
    with pytest.raises(ToolError, match="only be cut by position"):
        plan(tmp_path, Selection(drop=1), calib=models.write_rows(tmp_path / "rows", [[1, 2]]))
