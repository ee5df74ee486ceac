"""The API for modules and state dicts, its errors, and files from other releases."""

import json
import stat
from pathlib import Path

import pytest
import torch
from ckpt_models import tiny
from safetensors.torch import load_file, save_file
from torch import nn
from torchao import quantization as ao
from torchao_models import (
    ALL_TYPES,
    EIGHT_BIT,
    SPEECH_CORE,
    Speech,
    from_pretrained,
    outputs,
    read_file,
    relative_error,
    speech,
)

import torchao_ckpt
from ckpt_run.format.schemes import TYPES
from manifest_common import ToolError
from torchao_ckpt import Recipe, flatten, is_quantized, quantize_model, unflatten
from torchao_ckpt.numerics import backend

DATA = Path(__file__).parents[1] / "data"
KEY = "torchao_ckpt_json"
WQ = "text_encoder.blocks.0.attn.wq"


def quantized(kind="int8-weight-only", **options):
    model = speech()
    quantize_model(model, Recipe(kind, **options))
    return model


@pytest.mark.parametrize("kind", ALL_TYPES)
def test_quantize_save_and_load_a_custom_module(kind, tmp_path):
    model = speech()
    assert not is_quantized(model.state_dict())
    assert quantize_model(model, Recipe(kind)) == SPEECH_CORE
    assert is_quantized(model.state_dict())
    assert 0 < relative_error(outputs(model), outputs(speech())) < 0.1

    path = torchao_ckpt.save(model, tmp_path / "m.safetensors", {"config_json": "{}"})
    with torch.device("meta"):
        empty = Speech()
    assert torch.equal(outputs(torchao_ckpt.load(path, empty)), outputs(model))
    assert read_file(path)[1]["config_json"] == "{}"
    (tmp_path / "ordinary").touch()
    assert stat.S_IMODE(path.stat().st_mode) == stat.S_IMODE((tmp_path / "ordinary").stat().st_mode)
    again = torchao_ckpt.save(empty, tmp_path / "again.safetensors", {"config_json": "{}"})
    assert again.read_bytes() == path.read_bytes()


@pytest.mark.parametrize(
    ("kind", "extra"),
    [
        ("int8-weight-only", {"quantization_type": "int8_weight_only"}),
        (
            "int4-weight-only",
            {
                "quantization_type": "int4_weight_only",
                "group_size": 32,
                "packing_format": "portable",
            },
        ),
        (
            "float8-dynamic",
            {
                "quantization_type": "float8_dynamic_activation_float8_weight",
                "activation_value_lb": 1e-12,
            },
        ),
    ],
)
def test_flatten_goes_through_safetensors_with_its_metadata(kind, extra, tmp_path):
    model = quantized(kind, profile="all-linear")
    tensors, metadata = flatten(model.state_dict())
    assert json.loads(metadata[KEY]) == extra | {
        "format_version": 1,
        "backend": "torchao",
        "backend_version": backend.VERSION,
        "compute_dtype": "bfloat16",
        "profile": "all-linear",
        "quantized_modules": 5,
    }
    save_file(tensors, tmp_path / "m.safetensors", metadata)
    state, info = unflatten(*read_file(tmp_path / "m.safetensors"))
    assert info.to_dict() == json.loads(metadata[KEY])
    fresh = Speech()
    fresh.load_state_dict(state, assign=True)
    assert torch.equal(outputs(fresh), outputs(model))


@pytest.mark.parametrize("embeddings", [None, "int8"])
def test_a_tied_model_is_saved_once_and_stays_tied(embeddings, tmp_path):
    model = tiny()
    quantize_model(model, Recipe(profile="all-linear", embeddings=embeddings))
    folder = torchao_ckpt.save(model, tmp_path / "folder")
    assert not any("lm_head" in name for name in read_file(folder / "model.safetensors")[0])
    assert torchao_ckpt.inspect_checkpoint(folder).quantization.embeddings == embeddings
    blank = tiny()  # seeded, so it would already hold the weights that are not quantized
    for parameter in blank.parameters():
        parameter.data.zero_()
    into = torchao_ckpt.load(folder, blank)
    for loaded in (from_pretrained(folder), torchao_ckpt.load(folder), into):
        assert loaded.lm_head.weight is loaded.model.embed_tokens.weight
        assert torch.equal(outputs(loaded), outputs(model))


def test_a_lone_linear_has_no_dot_in_its_key(tmp_path):
    linear, x = nn.Linear(32, 8), torch.randn(2, 32)
    quantize_model(linear, Recipe(profile="all-linear"))
    path = torchao_ckpt.save(linear, tmp_path / "m.safetensors")
    assert torch.equal(torchao_ckpt.load(path, nn.Linear(32, 8))(x), linear(x))


def test_pytorchs_own_transformer_keeps_its_attention_and_runs():
    model = nn.TransformerEncoder(nn.TransformerEncoderLayer(32, 2, 64, batch_first=True), 1).eval()
    x = torch.randn(2, 5, 32)
    with torch.no_grad():
        before = model(x)
        assert quantize_model(model) == ["layers.0.linear1", "layers.0.linear2"]
        assert 0 < relative_error(model(x), before) < 0.02


def test_an_error_leaves_the_model_and_the_file_as_they_were(tmp_path):
    model = speech()
    model.get_submodule(SPEECH_CORE[-1]).weight.data[0, 0] = torch.nan
    with pytest.raises(ToolError, match=r"mlp\.0\.weight holds NaN"):
        quantize_model(model)
    assert not is_quantized(model.state_dict())
    with pytest.raises(torchao_ckpt.SelectionError, match="already quantized"):
        quantize_model(quantized())
    path = tmp_path / "m.safetensors"
    path.write_text("mine")
    with pytest.raises(ToolError, match="already exists"):
        torchao_ckpt.save(quantized(), path)
    assert path.read_text() == "mine"


def test_a_model_of_another_shape_is_refused(tmp_path):
    path = torchao_ckpt.save(quantized(), tmp_path / "m.safetensors")
    with pytest.raises(ToolError, match="has another shape for"):
        torchao_ckpt.load(path, Speech(64))


def test_what_could_not_be_read_back_is_not_flattened():
    with pytest.raises(torchao_ckpt.NotQuantizedError):
        flatten(speech().state_dict())
    state = quantized("float8-weight-only").state_dict()
    state[f"{WQ}.weight"] = quantized("int4-weight-only").state_dict()[f"{WQ}.weight"]
    with pytest.raises(torchao_ckpt.UnsupportedTypeError, match="mixes"):
        flatten(state)
    grouped = ao.Int8Tensor.from_hp(torch.randn(8, 64), ao.PerGroup(32))
    with pytest.raises(torchao_ckpt.MetadataError, match=r"a\.weight"):
        flatten({"a.weight": grouped})


def edit_info(**changes):
    return lambda _, meta: meta.update({KEY: json.dumps(json.loads(meta[KEY]) | changes)})


def edit_record(old, new):
    return lambda _, meta: meta.update({f"{WQ}.weight": meta[f"{WQ}.weight"].replace(old, new)})


@pytest.mark.parametrize(
    ("damage", "error", "words"),
    [
        (edit_info(format_version=2), "UnsupportedVersionError", "format_version 2"),
        (edit_info(format_version=True), "UnsupportedVersionError", "format_version True"),
        (edit_info(backend="bnb"), "UnsupportedBackendError", "bnb"),
        (edit_info(quantization_type="int3"), "UnsupportedTypeError", "int3"),
        (edit_info(packing_format="marlin"), "UnsupportedTypeError", "marlin"),
        (edit_info(quantized_modules="3"), "InvalidMetadataError", "quantized_modules"),
        (edit_info(compute_dtype="int8"), "InvalidMetadataError", "compute_dtype"),
        (lambda _, meta: meta.update({KEY: "{"}), "InvalidMetadataError", "not valid JSON"),
        (lambda _, meta: meta.update({KEY: "[]"}), "InvalidMetadataError", "not a JSON object"),
        (lambda _, meta: meta.pop(KEY), "NotQuantizedError", "has no"),
        (lambda _, meta: meta.update(tensor_names="[]"), "NotQuantizedError", "no tensor"),
        (lambda t, _: t.update({"a.b": torch.ones(1)}), "LeftoverTensorsError", "a.b"),
        (lambda t, _: t.update({"stray": torch.ones(1)}), "LeftoverTensorsError", "stray"),
        (lambda t, _: t.pop(f"{WQ}._weight_scale"), "MissingTensorsError", "_weight_scale"),
        (lambda t, _: t.pop("out_proj.bias"), "MissingTensorsError", "out_proj.bias"),
        (lambda t, _: t.pop("gain"), "MissingTensorsError", "gain"),
        (
            lambda t, _: t.update({f"{WQ}._weight_scale": torch.ones(3, 1)}),
            "InvalidMetadataError",
            "is stored as",
        ),
        (edit_record("Int8Tensor", "MXTensor"), "UnsupportedTypeError", "MXTensor"),
        (edit_record("bfloat16", "load"), "InvalidMetadataError", "dtype"),
        (edit_record("[1, 32]", "[1, 8]"), "InvalidMetadataError", "block_size"),
    ],
)
def test_each_fault_has_its_own_error(damage, error, words, tmp_path):
    tensors, metadata = flatten(quantized().state_dict())
    damage(tensors, metadata)
    with pytest.raises(getattr(torchao_ckpt, error), match=words):
        unflatten(tensors, metadata)
    save_file(tensors, tmp_path / "bad.safetensors", metadata)
    with pytest.raises(getattr(torchao_ckpt, error), match=rf"bad\.safetensors.*{words}"):
        torchao_ckpt.load(tmp_path / "bad.safetensors", Speech())


@pytest.mark.parametrize("kind", [t.long_name for t in TYPES if t.name in EIGHT_BIT])
def test_irodori_files_from_torchao_016(kind, tmp_path):
    path = DATA / f"irodori-{kind}.safetensors"
    _, info = unflatten(*read_file(path))
    assert (info.quantization_type, info.backend_version) == (kind, "0.16.0")
    expected = load_file(DATA / "irodori-outputs.safetensors")[f"{kind}/output"]
    assert relative_error(outputs(torchao_ckpt.load(path, Speech())), expected) < 0.005

    torchao_ckpt.dequantize_checkpoint(path, tmp_path)
    tensors, metadata = read_file(tmp_path / "model.safetensors")
    assert metadata == {"config_json": '{"width":32}', "format": "pt"}
    plain = speech()
    plain.load_state_dict(tensors)
    assert relative_error(outputs(plain), expected) < 0.03


def test_irodori_int4_is_inspected_anywhere_and_refused_by_name_on_a_cpu(tmp_path):
    record = {
        "_type": "Int4TilePackedTo4dTensor",
        "_data": {"block_size": [1, 128], "shape": [12, 256]},
        "_tensor_data_names": ["qdata", "scale_and_zero"],
    }
    info = json.loads(
        read_file(DATA / "irodori-int8_weight_only.safetensors")[1]["irodori_quantization_json"]
    )
    info |= {"quantization_type": "int4_weight_only", "packing_format": "tile_packed_to_4d"}
    tensors = {
        "0._weight_qdata": torch.zeros(2, 8, 32, 4, dtype=torch.int32),
        "0._weight_scale_and_zero": torch.zeros(8, 16, 2, dtype=torch.bfloat16),
    }
    entries = {"0.weight": record, "tensor_names": ["0.weight"], "irodori_quantization_json": info}
    path = tmp_path / "int4.safetensors"
    save_file(tensors, path, {key: json.dumps(value) for key, value in entries.items()})
    assert torchao_ckpt.inspect_checkpoint(path).parameters == 12 * 256
    state, _ = unflatten(*read_file(path))
    assert isinstance(state["0.weight"], ao.Int4TilePackedTo4dTensor)
    assert flatten(state)[0].keys() == tensors.keys()
    with pytest.raises(ToolError, match="only on a CUDA GPU"):
        torchao_ckpt.load(path, nn.Sequential(nn.Linear(256, 12, bias=False)))


@pytest.mark.parametrize("kind", ["int8-weight-only", "int4-weight-only"])
def test_format_1_files_keep_opening(kind):
    model = torchao_ckpt.load(DATA / f"format-1-{kind}.safetensors", Speech())
    expected = load_file(DATA / "format-1-outputs.safetensors")[kind]
    assert relative_error(outputs(model), expected) < 0.005


def test_saving_over_a_checkpoint_keeps_its_tokenizer_and_drops_its_manifest(llama, tmp_path):
    folder = tmp_path / "q"
    torchao_ckpt.quantize_checkpoint(llama, folder, max_shard_size="30KB")
    (folder / "tokenizer.json").write_text('{"model": {"vocab": {}}}')
    model = torchao_ckpt.load(folder)
    torchao_ckpt.save(model, folder, force=True)
    kept = {"config.json", "generation_config.json", "model.safetensors", "tokenizer.json"}
    assert {path.name for path in folder.iterdir()} == kept
    assert list(tmp_path.iterdir()) == [folder]
    assert torch.equal(outputs(from_pretrained(folder)), outputs(model))


def test_unstored_buffers_on_the_meta_device_are_computed_or_refused(llama, tmp_path):
    torchao_ckpt.quantize_checkpoint(llama, tmp_path / "q")
    built = torchao_ckpt.load(tmp_path / "q")
    with torch.device("meta"):
        empty, custom = type(built)(built.config), Speech()
        custom.register_buffer("angles", torch.ones(4), persistent=False)
    assert torch.equal(outputs(torchao_ckpt.load(tmp_path / "q", empty)), outputs(built))
    with pytest.raises(ToolError, match="buffer angles"):
        torchao_ckpt.load(torchao_ckpt.save(quantized(), tmp_path / "m.safetensors"), custom)
