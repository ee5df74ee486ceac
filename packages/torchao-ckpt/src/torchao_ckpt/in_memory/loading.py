"""Load a quantized checkpoint into a model."""

from typing import Any

import torch
from torch import Tensor, nn

from ckpt_run.format.records import contents_of, some
from ckpt_run.running.modules import compute_buffers, parameter_names
from ckpt_run.running.tensor_files import read_tensor
from manifest_common import Checkpoint, ToolError, open_checkpoint
from manifest_common.disk.files import StrPath
from torchao_ckpt.in_memory.modules import set_parameter
from torchao_ckpt.numerics import backend
from torchao_ckpt.numerics.devices import find_device, find_dtype


def load(
    path: StrPath,
    model: nn.Module | None = None,
    *,
    device: str | torch.device = "cpu",
    dtype: str | torch.dtype | None = None,
    revision: str | None = None,
) -> Any:
    """Load a quantized checkpoint of any type, and return the model.

    Without `model`, the transformers model that config.json describes is built, in eval mode.
    A given `model`, which may be on the meta device, has its tensors replaced.
    """
    checkpoint = open_checkpoint(path, revision)
    target = find_device(device)
    compute = None if dtype is None else find_dtype(dtype)
    contents = contents_of(checkpoint)
    if model is None:
        return build_model(checkpoint, target, compute or find_dtype(contents.info.compute_dtype))
    plain, state = _split_state(checkpoint, target, compute)
    for name, tensor in plain.items():
        state[name] = tensor.to(target, compute if tensor.is_floating_point() else None)
    state |= {name: state[first] for name, first in contents.tied.items()}
    _fill_unstored_buffers(model, target)
    _assign(model, state, checkpoint.source.name)
    # Buffers that no checkpoint stores have to follow the weights.
    for module in model.modules():
        for name, buffer in module.named_buffers(recurse=False):
            setattr(module, name, buffer.to(target))
    return model


def _fill_unstored_buffers(model: nn.Module, device: torch.device) -> None:
    stored = model.state_dict()
    empty = [
        name for name, buffer in model.named_buffers() if buffer.is_meta and name not in stored
    ]
    if not empty:
        return
    if not hasattr(model, "initialize_weights") or not hasattr(model, "save_pretrained"):
        raise ToolError(
            f"no checkpoint stores the buffer {some(empty)}, and it is on the meta device; "
            "create it on a real device"
        )
    compute_buffers(model, device)


def _assign(model: nn.Module, state: dict[str, Tensor], source: str) -> None:
    ties = parameter_names(model)
    for name in ties.keys() & state.keys():
        for other in ties[name]:
            state.setdefault(other, state[name])
    expected = model.state_dict()
    problems = {
        "lacks": [name for name in expected if name not in state],
        "has no place in the model for": [name for name in state if name not in expected],
        "has another shape for": [
            name for name in state if name in expected and state[name].shape != expected[name].shape
        ],
    }
    for problem, names in problems.items():
        if names:
            raise ToolError(
                f"{source} does not fit {type(model).__name__}: it {problem} {some(names)}"
            )
    # One Parameter for each tensor keeps tied weights tied.
    parameters = {id(state[name]): nn.Parameter(state[name], requires_grad=False) for name in ties}
    model.load_state_dict(state | {name: parameters[id(state[name])] for name in ties}, assign=True)
    for parameter in filter(backend.is_quantized_tensor, model.parameters()):
        parameter.requires_grad_(False)


def build_model(checkpoint: Checkpoint, device: torch.device, dtype: torch.dtype) -> Any:
    """The whole transformers model, with torchao's tensors in it."""
    from ckpt_run.running.skeleton import Skeleton, UnknownModelError, no_progress_bars

    name = checkpoint.source.name
    try:
        skeleton = Skeleton.of(checkpoint)
    except UnknownModelError as error:
        raise UnknownModelError(
            f"{error}, so the model cannot be built; in Python, pass your own to torchao_ckpt.load"
        ) from error
    plain, quantized = _split_state(checkpoint, device, dtype)
    skeleton.require_complete({key: tuple(t.shape) for key, t in (plain | quantized).items()}, name)
    # transformers renames and ties the weights. It gets stand-ins that take no memory.
    blanks = {key: torch.zeros((), dtype=dtype).expand(t.shape) for key, t in quantized.items()}
    with no_progress_bars():
        model = type(skeleton.model).from_pretrained(
            None,
            config=skeleton.model.config,
            state_dict=plain | blanks,
            dtype=dtype,
        )
    settings = checkpoint.source.read_json("generation_config.json")
    if settings and model.can_generate():
        model.generation_config = type(model.generation_config).from_dict(settings)

    ties = parameter_names(model)
    parameters: dict[str, nn.Parameter] = {}
    for key, tensor in quantized.items():
        names = ties.get(skeleton.target(key) or "", [])
        parameters |= dict.fromkeys(names, nn.Parameter(tensor, requires_grad=False))
    # Moving a stand-in to another device would give it its full size.
    for target in parameters:
        set_parameter(model, target, None)
    model.to(device)
    for target, parameter in parameters.items():
        set_parameter(model, target, parameter)
    return model


def _split_state(
    checkpoint: Checkpoint, device: torch.device, dtype: torch.dtype | None
) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
    """The plain tensors as stored, and the quantized ones ready to run."""
    contents = contents_of(checkpoint)
    quantized = {}
    for name, weight in contents.quantized.items():
        backend.require_runnable(weight.scheme, device)
        parts = {p: read_tensor(checkpoint.tensors[s]).to(device) for p, s in weight.parts.items()}
        quantized[name] = backend.join(weight.record, parts, dtype)
    return {name: read_tensor(checkpoint.tensors[name]) for name in contents.plain}, quantized
