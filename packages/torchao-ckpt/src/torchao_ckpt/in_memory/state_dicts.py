"""Turn a state dict that holds torchao tensors into plain tensors and metadata, and back."""

from collections import Counter
from collections.abc import Mapping

import torch
from torch import Tensor

from ckpt_run.format import records
from ckpt_run.format.errors import NotQuantizedError, UnsupportedTypeError
from ckpt_run.format.metadata import QuantizationInfo, describe
from ckpt_run.format.records import Contents, Record
from ckpt_run.format.schemes import INT8, Scheme
from ckpt_run.running.tensor_files import DTYPE_CODES
from torchao_ckpt.numerics import backend
from torchao_ckpt.numerics.devices import dtype_name, find_device, find_dtype
from torchao_ckpt.selection.layers import core_linears, module_of


def is_quantized(state_dict: Mapping[str, object]) -> bool:
    """Whether a state dict holds a torchao tensor."""
    return any(map(backend.is_quantized_tensor, state_dict.values()))


def flatten(
    state_dict: Mapping[str, Tensor],
    metadata: Mapping[str, str] | None = None,
    *,
    profile: str | None = None,
) -> tuple[dict[str, Tensor], dict[str, str]]:
    """The tensors and header metadata to give `safetensors.torch.save_file`.

    `metadata` is kept. Tied weights are stored once. The type is read from the tensors, and the
    `profile`, unless given, from which layers are quantized.
    """
    if not is_quantized(state_dict):
        raise NotQuantizedError("nothing in the state dict is quantized; call quantize_model first")
    tensors: dict[str, Tensor] = {}
    entries: dict[str, Record] = {}
    schemes: dict[str, Scheme] = {}
    first_names: dict[object, str] = {}
    for name, tensor in state_dict.items():
        first = first_names.setdefault(_identity(tensor), name)
        if first != name:
            entries[name] = records.PLAIN | {"tied_to": first}
        elif backend.is_quantized_tensor(tensor):
            entries[name], parts = backend.split(tensor)
            schemes[name] = _scheme_of(name, entries[name], parts)
            tensors |= {records.stored_name(name, part): data for part, data in parts.items()}
        else:
            entries[name], tensors[name] = records.PLAIN, tensor

    # An int8 token table can accompany any type.
    others = {scheme for scheme in schemes.values() if scheme != Scheme(INT8)}
    if len(others) > 1:
        raise UnsupportedTypeError("a file holds one type and group size, and this mixes several")
    scheme = others.pop() if others else Scheme(INT8)
    main = [name for name, used in schemes.items() if used == scheme]
    modules = set(map(module_of, main))
    info = describe(
        scheme,
        backend_version=backend.VERSION,
        compute_dtype=Counter(dtype_name(state_dict[n].dtype) for n in main).most_common(1)[0][0],
        profile=profile or ("core" if core_linears(modules) == modules else "all-linear"),
        modules=len(schemes),
        embeddings=len(main) < len(schemes),
    )
    header = records.write_metadata(metadata or {}, info, entries)
    # What could not be read back is refused now, while the caller still has the model.
    _contents(tensors, header)
    return {name: _own_storage(tensor) for name, tensor in tensors.items()}, header


def _identity(tensor: Tensor) -> object:
    """Equal for the entries of a tied weight, which `state_dict` makes separate objects."""
    data: Tensor = getattr(tensor, "qdata", tensor)
    if not data.numel():
        return object()
    return data.device, data.data_ptr(), data.dtype, data.shape, data.stride()


def _own_storage(tensor: Tensor) -> Tensor:
    """safetensors refuses a tensor that is a view of a larger or shared one."""
    whole = tensor.is_contiguous() and tensor.nbytes == tensor.untyped_storage().nbytes()
    return (
        tensor.detach() if whole else tensor.detach().clone(memory_format=torch.contiguous_format)
    )


def _scheme_of(name: str, record: Record, parts: backend.Parts) -> Scheme:
    try:
        return records.read_scheme(record, tuple(parts["qdata"].shape))[0]
    except ValueError as error:
        raise UnsupportedTypeError(f"{name} is in none of the five types ({error})") from error


def _contents(tensors: Mapping[str, Tensor], metadata: Mapping[str, str]) -> Contents:
    specs = {name: (DTYPE_CODES.get(t.dtype, ""), tuple(t.shape)) for name, t in tensors.items()}
    return records.read_contents(specs, metadata)


def unflatten(
    tensors: Mapping[str, Tensor],
    metadata: Mapping[str, str],
    *,
    device: str | torch.device | None = None,
    dtype: str | torch.dtype | None = None,
) -> tuple[dict[str, Tensor], QuantizationInfo]:
    """The state dict that `flatten`, `quantize` or Irodori-TTS stored, and how it was quantized.

    `device` moves the tensors, and decides which torchao class portable int4 becomes. `dtype`
    replaces the compute dtype.
    """
    contents = _contents(tensors, metadata)
    target = None if device is None else find_device(device)
    compute = None if dtype is None else find_dtype(dtype)
    state = {}
    for name in contents.plain:
        tensor = tensors[name]
        state[name] = tensor.to(target, compute if tensor.is_floating_point() else None)
    for name, weight in contents.quantized.items():
        if target is not None:
            backend.require_runnable(weight.scheme, target)
        parts = {part: tensors[stored].to(target) for part, stored in weight.parts.items()}
        state[name] = backend.join(weight.record, parts, compute)
    return state | {name: state[first] for name, first in contents.tied.items()}, contents.info
