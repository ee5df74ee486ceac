"""Models in other formats and layouts are refused by name, from their headers."""

import json

import numpy as np
import pytest
from safetensors.numpy import save_file

from ckpt_run.model.opening import open_model
from ckpt_run.tokenizer.loading import ModelTokenizer
from manifest_common import ToolError
from manifest_common.model.source import locate_model

TABLE = "model.embed_tokens.weight"
LLAMA = {"model_type": "llama", "architectures": ["LlamaForCausalLM"]}


def save(folder, tensors, config=LLAMA, **metadata):
    arrays = {k: v if isinstance(v, np.ndarray) else np.ones(v, "f4") for k, v in tensors.items()}
    save_file(arrays, folder / "model.safetensors", metadata)
    (folder / "config.json").write_text(json.dumps(config))
    return folder


@pytest.mark.parametrize(
    ("name", "title"),
    [
        ("model-Q4_K_M.gguf", "GGUF"),
        ("pytorch_model-00001-of-00002.bin", "pickled PyTorch"),
        ("epoch=3.ckpt", "pickled PyTorch"),
        ("tf_model.h5", "TensorFlow"),
        ("flax_model.msgpack", "Flax"),
        ("model.onnx", "ONNX"),
        ("openvino_model.bin", "OpenVINO"),
        ("weights.npz", "MLX"),
    ],
)
def test_another_file_format(tmp_path, name, title):
    (tmp_path / name).write_bytes(bytes(64))
    with pytest.raises(ToolError, match=f"in {title} format"):
        ModelTokenizer(locate_model(tmp_path))
    for _ in ("without a config", "with one"):
        for spec in (tmp_path, tmp_path / name):
            for read in (open_model, lambda spec: locate_model(spec).require_config()):
                with pytest.raises(ToolError, match=f"in {title} format .*transformers"):
                    read(spec)
        (tmp_path / "config.json").write_text(json.dumps(LLAMA))


def test_gguf_is_known_without_its_ending(tmp_path):
    (tmp_path / "sha256-00").write_bytes(b"GGUF" + bytes(60))
    with pytest.raises(ToolError, match="in GGUF format"):
        open_model(tmp_path / "sha256-00")


def test_other_formats_may_lie_beside_the_safetensors(tmp_path):
    for name in ("model.gguf", "pytorch_model.bin", "params.json"):
        (tmp_path / name).touch()
    assert list(open_model(save(tmp_path, {TABLE: (2, 2)})).tensors) == [TABLE]


@pytest.mark.parametrize(
    ("config", "tensors", "method"),
    [
        ({"quantization_config": {"quant_method": "gptq"}}, {}, "GPTQ"),
        ({"quantization_config": {"load_in_4bit": True}}, {}, "bitsandbytes"),
        ({"quantization": {"bits": 4}, "quantization_config": {"bits": 4}}, {}, "MLX"),
        ({"text_config": {"quantization_config": {"quant_method": "awq"}}}, {}, "AWQ"),
        ({"compression_config": {"format": "packed"}}, {}, "compressed-tensors"),
        ({}, {"q.qweight": (2,), "q.g_idx": (2,)}, "GPTQ"),
        ({}, {"q.weight": np.ones(2, "u4"), "q.scales": (2,)}, "MLX"),
    ],
)
def test_another_tools_quantization(tmp_path, config, tensors, method):
    with pytest.raises(ToolError, match=f"quantized with {method}, .*unquantized"):
        open_model(save(tmp_path, {TABLE: (2, 2)} | tensors, LLAMA | config))


@pytest.mark.parametrize(
    ("key", "prefix"),
    [
        (f"module._orig_mod.{TABLE}", "module."),
        (f"base_model.model.{TABLE}", "base_model.model."),
        (f"_forward_module.{TABLE}", "_forward_module."),
        (f"student.{TABLE}", "student."),
        ("model._orig_mod.norm.weight", "_orig_mod."),
        ("model.layers.0.module.mlp.up_proj.weight", "module."),
        ("model.layers.0._checkpoint_wrapped_module.mlp.weight", "_checkpoint_wrapped_module."),
        ("model.layers.0.mlp.up_proj.base_layer.weight", "base_layer."),
    ],
)
def test_a_wrappers_prefix(tmp_path, key, prefix):
    with pytest.raises(ToolError, match=f"the prefix {prefix},"):
        open_model(save(tmp_path, {key: (2, 2)}))
    assert list(open_model(save(tmp_path, {key: (2, 2)}, config={})).tensors) == [key]


def test_a_name_that_is_usual_in_one_family_is_a_wrappers_in_another(tmp_path):
    bert = {"model_type": "bert", "architectures": ["BertForMaskedLM"]}
    table = "bert.embeddings.word_embeddings.weight"
    assert list(open_model(save(tmp_path, {table: (2, 2)}, bert)).tensors) == [table]
    with pytest.raises(ToolError, match=r"the prefix model\.,"):
        open_model(save(tmp_path, {f"model.{table}": (2, 2)}, bert))


@pytest.mark.parametrize(
    "tensors",
    [{"layers.0.conv.conv.weight": (8, 3, 1)}, {"layers.0.mlp.switch_mlp.up_proj.weight": (2, 2)}],
)
def test_mlxs_layout_is_refused_only_where_it_differs(tmp_path, tensors):
    alike = {TABLE: (2, 2), "layers.1.conv.conv.weight": (8, 1, 3), "a.conv_module.weight": (2,)}
    assert len(open_model(save(tmp_path, alike, format="mlx")).tensors) == 3
    with pytest.raises(ToolError, match="MLX's layout"):
        open_model(save(tmp_path, alike | tensors, format="mlx"))
