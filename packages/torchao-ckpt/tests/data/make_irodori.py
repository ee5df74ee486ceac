"""Write the irodori-*.safetensors fixtures. Run from `tests/`, with torchao 0.16 installed:

    PYTHONPATH=. python data/make_irodori.py

The weights are random. The tensors and their records come from torchao 0.16 itself, and the JSON
beside them has the fields that Irodori-TTS writes.
"""

import json
from pathlib import Path

import torch
import torchao
from safetensors.torch import save_file
from torchao import quantization as ao
from torchao.prototype.safetensors.safetensors_support import flatten_tensor_state_dict
from torchao.quantization import quant_api
from torchao_models import SPEECH_CORE, outputs, speech

CONFIGS = {
    "int8_weight_only": ao.Int8WeightOnlyConfig(version=2),
    "int8_dynamic_activation_int8_weight": ao.Int8DynamicActivationInt8WeightConfig(version=2),
    "float8_weight_only": ao.Float8WeightOnlyConfig(version=2),
    "float8_dynamic_activation_float8_weight": ao.Float8DynamicActivationFloat8WeightConfig(
        activation_value_lb=1e-12, version=2
    ),
}

assert torchao.__version__.startswith("0.16")
# torchao asks for a GPU before float8-dynamic, though the arithmetic needs none.
quant_api._check_hardware_support = lambda granularity: None
quant_api.is_sm_at_least_89 = lambda: True

expected = {}
for name, config in CONFIGS.items():
    model = speech()
    ao.quantize_(model, config, lambda _, path: path in SPEECH_CORE)
    tensors, metadata = flatten_tensor_state_dict(model.state_dict())
    info = {
        "format_version": 1,
        "backend": "torchao",
        "backend_version": torchao.__version__,
        "quantization_type": name,
        "compute_dtype": "bfloat16",
        "profile": "core",
        "quantized_modules": len(SPEECH_CORE),
    }
    if name.startswith("float8_dynamic"):
        info["activation_value_lb"] = 1e-12
    metadata |= {"config_json": '{"width":32}', "irodori_quantization_json": json.dumps(info)}
    save_file(tensors, Path(__file__).with_name(f"irodori-{name}.safetensors"), metadata)
    expected |= {f"{name}/output": outputs(model).to(torch.bfloat16)}
save_file(expected, Path(__file__).with_name("irodori-outputs.safetensors"))
