"""Each type's stored tensors, against torchao's own, and through each way of loading them."""

import json
import shutil

import pytest
import torch
import transformers
from ckpt_models import save_tiny, tiny, token_ids
from safetensors.torch import save_file
from torchao import quantization as ao
from torchao.prototype.safetensors.safetensors_support import (
    flatten_tensor_state_dict,
    unflatten_tensor_state_dict,
)
from torchao.quantization import quant_api
from torchao_models import ALL_TYPES, EIGHT_BIT, from_pretrained, outputs, read_file, relative_error

import torchao_ckpt
from ckpt_run.rounding import int4
from ckpt_run.running import tensor_files
from ckpt_run.running.devices import works
from manifest_common import ToolError
from torchao_ckpt import Recipe, quantize_checkpoint
from torchao_ckpt.numerics import backend

CONFIGS = {
    "int8-weight-only": ao.Int8WeightOnlyConfig,
    "int8-dynamic": ao.Int8DynamicActivationInt8WeightConfig,
    "float8-weight-only": ao.Float8WeightOnlyConfig,
    "float8-dynamic": lambda: ao.Float8DynamicActivationFloat8WeightConfig(
        activation_value_lb=1e-12
    ),
}
INT4 = Recipe("int4-weight-only")
needs_cuda = pytest.mark.skipif(
    not torch.cuda.is_available() or torch.cuda.get_device_capability()[0] < 8,
    reason="needs a CUDA GPU of compute capability 8.0 or later",
)


@pytest.fixture
def tiny_slabs(monkeypatch):
    """Have even tiny tensors cross slab and chunk boundaries, with a single row left over."""
    monkeypatch.setattr(tensor_files, "_SLAB_BYTES", 31 * 128)
    monkeypatch.setattr("ckpt_run.rounding.int4._CPU_CHUNK_ELEMENTS", 5 * 64)


@pytest.mark.usefixtures("tiny_slabs")
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
@pytest.mark.parametrize("kind", EIGHT_BIT)
def test_8bit_tensors_and_records_equal_torchaos(kind, dtype, tmp_path, monkeypatch):
    # quantize_ asks for a GPU before float8-dynamic, though its arithmetic needs none.
    monkeypatch.setattr(quant_api, "_check_hardware_support", lambda granularity: None)
    monkeypatch.setattr(quant_api, "is_sm_at_least_89", lambda: True)
    source = save_tiny(tmp_path / "source", dtype=dtype, tie_word_embeddings=False)
    quantize_checkpoint(source, tmp_path / "out", Recipe(kind, profile="all-linear"))
    ours, our_records = read_file(tmp_path / "out/model.safetensors")

    model, config = from_pretrained(source), CONFIGS[kind]()
    config.set_inductor_config = False
    ao.quantize_(model, config)
    theirs, their_records = flatten_tensor_state_dict(model.state_dict())
    assert ours.keys() == theirs.keys()
    for name, tensor in theirs.items():
        assert ours[name].dtype == tensor.dtype
        assert torch.equal(ours[name].view(torch.uint8), tensor.view(torch.uint8)), name
    for name in model.state_dict():
        assert json.loads(our_records[name]) == json.loads(their_records[name])
    assert not unflatten_tensor_state_dict(ours, our_records)[1]


@pytest.mark.parametrize("embeddings", [None, "int8"])
@pytest.mark.parametrize("kind", EIGHT_BIT)
def test_8bit_shards_load_with_plain_from_pretrained(kind, embeddings, llama, tmp_path):
    recipe = Recipe(kind, embeddings=embeddings)
    quantize_checkpoint(llama, tmp_path, recipe, max_shard_size="30KB")
    assert len(list(tmp_path.glob("*.safetensors"))) > 2
    model, in_memory = from_pretrained(tmp_path), from_pretrained(llama)
    assert model.lm_head.weight is model.model.embed_tokens.weight
    assert 0 < relative_error(outputs(model), outputs(in_memory)) < 0.25
    torchao_ckpt.quantize_model(in_memory, recipe)
    assert torch.equal(outputs(model), outputs(in_memory))
    assert torch.equal(outputs(torchao_ckpt.load(tmp_path)), outputs(in_memory))


@pytest.mark.usefixtures("tiny_slabs")
@pytest.mark.parametrize("kind", ALL_TYPES)
def test_dequantize_writes_the_values_that_torchao_computes_with(kind, llama, tmp_path):
    quantize_checkpoint(llama, tmp_path / "q", Recipe(kind, embeddings="int8"))
    torchao_ckpt.dequantize_checkpoint(
        tmp_path / "q", tmp_path / "plain", dtype="float32", max_shard_size="100KB"
    )
    plain = from_pretrained(tmp_path / "plain")
    assert plain.dtype == torch.float32
    assert not hasattr(plain.config, "quantization_config")
    loaded = torchao_ckpt.load(tmp_path / "q", dtype="float32")
    for name, weight in loaded.state_dict().items():
        values = weight.dequantize() if backend.is_quantized_tensor(weight) else weight
        assert torch.equal(plain.state_dict()[name], values), name
    assert loaded.generate(token_ids(1, 3), max_new_tokens=2, min_new_tokens=2).shape == (1, 5)


def test_portable_int4_is_the_documented_layout(llama, tmp_path):
    quantize_checkpoint(llama, tmp_path, Recipe("int4-weight-only", group_size=32))
    tensors, _ = read_file(tmp_path / "model.safetensors")
    path = "model.layers.1.mlp.down_proj"
    qdata, scale, zero = (tensors[f"{path}._weight_{p}"] for p in ("qdata", "scale", "zero_point"))
    assert (qdata.dtype, scale.dtype, zero.dtype) == (torch.uint8, torch.float16, torch.uint8)
    assert torch.equal(scale, scale.bfloat16().half())
    assert zero.max() <= 15
    codes = torch.empty(64, 128)
    codes[:, 0::2], codes[:, 1::2] = qdata % 16, qdata // 16
    step = scale.float().repeat_interleave(32, dim=1)
    values = step * (codes - zero.repeat_interleave(32, dim=1))
    source = tiny().get_submodule(path).weight
    assert ((values - source).abs() <= 0.56 * step).all()
    assert qdata.nbytes + scale.nbytes + zero.nbytes <= 0.30 * source.nbytes
    loaded = torchao_ckpt.load(tmp_path, dtype=torch.float32).get_submodule(path).weight
    assert torch.equal(loaded.dequantize(), values)


def test_plain_from_pretrained_refuses_portable_int4_and_names_the_loader(llama, tmp_path):
    quantize_checkpoint(llama, tmp_path, INT4)
    with pytest.raises(ValueError, match=r"torchao_ckpt\.load"):
        transformers.AutoModelForCausalLM.from_pretrained(tmp_path)


@pytest.mark.parametrize("kind", ALL_TYPES)
def test_zero_rows_and_zero_tensors_stay_zero(kind, tmp_path):
    model = tiny()
    model.model.layers[0].mlp.up_proj.weight.data[5] = 0
    model.model.layers[1].mlp.up_proj.weight.data[:] = 0
    model.save_pretrained(tmp_path / "source")
    quantize_checkpoint(tmp_path / "source", tmp_path / "out", Recipe(kind))
    loaded = torchao_ckpt.load(tmp_path / "out")
    assert not loaded.model.layers[0].mlp.up_proj.weight.dequantize()[5].any()
    assert not loaded.model.layers[1].mlp.up_proj.weight.dequantize().any()
    assert outputs(loaded).isfinite().all()


def test_weights_compute_in_the_dtype_that_the_config_loads_in(tmp_path):
    source = save_tiny(tmp_path / "source", dtype=torch.float32)
    config = json.loads((source / "config.json").read_text())
    (source / "config.json").write_text(json.dumps(config | {"dtype": "bfloat16"}))
    quantize_checkpoint(source, tmp_path / "out", Recipe("float8-weight-only"))
    theirs = outputs(from_pretrained(source))
    model = from_pretrained(tmp_path / "out")
    assert model.model.layers[0].mlp.up_proj.weight.dequantize().dtype == torch.bfloat16
    assert 0 < relative_error(outputs(model), theirs) < 0.2


def test_a_config_with_no_dtype_gains_the_weights(tmp_path):
    source = save_tiny(tmp_path / "source")
    config = json.loads((source / "config.json").read_text())
    del config["dtype"]
    (source / "config.json").write_text(json.dumps(config))
    quantize_checkpoint(source, tmp_path / "out", Recipe("float8-weight-only"))
    model = from_pretrained(tmp_path / "out")
    assert model.dtype == torch.bfloat16
    assert relative_error(outputs(model), outputs(tiny())) < 0.2


def test_dtype_converts_everything_and_gives_float16_scales(tmp_path):
    source = save_tiny(tmp_path / "source", dtype=torch.float32)
    quantize_checkpoint(source, tmp_path / "out", dtype="fp16")
    model = from_pretrained(tmp_path / "out")
    assert {parameter.dtype for parameter in model.parameters()} == {torch.float16}
    scale = model.model.layers[0].mlp.up_proj.weight.scale
    assert torch.equal(scale, scale.half().float())


def test_source_metadata_is_kept_even_where_it_would_break_a_loader(tmp_path):
    source = save_tiny(tmp_path / "source")
    tensors, metadata = read_file(source / "model.safetensors")
    metadata |= {"author": "café", "modelspec.version": "1", "tensor_names": "mine"}
    save_file(tensors, source / "model.safetensors", metadata)
    quantize_checkpoint(source, tmp_path / "q")
    assert read_file(tmp_path / "q/model.safetensors")[1]["author"] == "café"
    from_pretrained(tmp_path / "q")
    torchao_ckpt.dequantize_checkpoint(tmp_path / "q", tmp_path / "plain")
    assert read_file(tmp_path / "plain/model.safetensors")[1] == metadata


def test_a_tied_head_that_is_stored_twice_is_quantized_once(tmp_path):
    source = save_tiny(tmp_path / "source")
    tensors, metadata = read_file(source / "model.safetensors")
    tensors["lm_head.weight"] = tensors["model.embed_tokens.weight"].clone()
    save_file(tensors, source / "model.safetensors", metadata)
    quantize_checkpoint(source, tmp_path / "out", Recipe(embeddings="int8"))
    assert not any("lm_head" in name for name in read_file(tmp_path / "out/model.safetensors")[0])
    assert isinstance(from_pretrained(tmp_path / "out").lm_head.weight, ao.Int8Tensor)

    shutil.rmtree(tmp_path / "out")
    tensors["lm_head.weight"][-1, -1] += 1
    save_file(tensors, source / "model.safetensors", metadata)
    with pytest.raises(ToolError, match="tie_word_embeddings"):
        quantize_checkpoint(source, tmp_path / "out", Recipe(embeddings="int8"))


def test_tinygemm_operands_give_the_portable_values_in_pytorchs_cpu_kernel():
    torch.manual_seed(0)
    parts = int4.round_int4(torch.randn(30, 96), 32)
    codes, scale_and_zero = backend.tinygemm_operands(parts)
    assert codes.shape == (32, 1024)
    packed = torch.ops.aten._convert_weight_to_int4pack_for_cpu(codes.int(), 8)
    identity = torch.eye(96, 1024, dtype=torch.bfloat16)
    values = torch.ops.aten._weight_int4pack_mm_for_cpu(identity, packed, 32, scale_and_zero)
    assert relative_error(values.T[:30], int4.restore_int4(**parts)) < 0.005


@needs_cuda
@pytest.mark.parametrize("calibrated", [False, True])
def test_tile_packed_loads_with_plain_from_pretrained(calibrated, llama, rows, tmp_path):
    recipe = Recipe("int4-weight-only", int4_layout="tile-packed")
    quantize_checkpoint(llama, tmp_path, recipe, device="cuda", calib=rows if calibrated else None)
    model = from_pretrained(tmp_path).cuda()
    assert isinstance(model.model.layers[0].mlp.up_proj.weight, ao.Int4TilePackedTo4dTensor)
    assert relative_error(model(token_ids().cuda()).logits.cpu(), outputs(tiny())) < 0.5


@needs_cuda
def test_portable_int4_loads_as_tile_packed_on_cuda(llama, tmp_path):
    quantize_checkpoint(llama, tmp_path, INT4, device="cuda")
    model = torchao_ckpt.load(tmp_path, device="cuda")
    assert isinstance(model.model.layers[0].mlp.up_proj.weight, ao.Int4TilePackedTo4dTensor)
    on_cpu = outputs(torchao_ckpt.load(tmp_path))
    assert relative_error(model(token_ids().cuda()).logits.cpu(), on_cpu) < 0.05


@pytest.mark.skipif(not works("mps"), reason="needs an Apple GPU")
def test_calibration_on_mps_loses_as_little_as_on_a_cpu(rows, tmp_path):
    sizes = {"hidden_size": 224, "intermediate_size": 448}  # past one strip of a sum
    source, exact = save_tiny(tmp_path / "source", **sizes), outputs(tiny(**sizes))
    errors = {}
    for device in ("cpu", "mps"):
        quantize_checkpoint(source, tmp_path / device, INT4, calib=rows, device=device)
        errors[device] = relative_error(outputs(torchao_ckpt.load(tmp_path / device)), exact)
    assert errors["mps"] == pytest.approx(errors["cpu"], rel=0.2)
