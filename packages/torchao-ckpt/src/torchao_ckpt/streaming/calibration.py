"""Run calibration rows through a model one block at a time, quantizing each block with GPTQ.

The model's own `forward` runs once with its blocks stubbed out, which records the masks and
positions that it passes to each. So no model family needs code here.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from manifest_common import Checkpoint, ToolError
from manifest_common.artifacts.rows import Rows
from manifest_common.terminal import console
from torchao_ckpt.numerics.gptq import gptq
from torchao_ckpt.numerics.int4 import restore_int4
from torchao_ckpt.selection.layers import block_of, module_of
from torchao_ckpt.selection.skeleton import Skeleton, compute_buffers
from torchao_ckpt.storage import read_tensor
from torchao_ckpt.streaming.batches import Batch, make_batches

_BATCH_TOKENS = 1024
_STRIP_ROWS = 192


@dataclass
class _Stream:
    """One batch: its current hidden states, and each block's other arguments."""

    hidden: Tensor
    calls: dict[str, tuple[tuple[Any, ...], dict[str, Any]]]

    def through(self, path: str, block: nn.Module) -> Tensor:
        args, kwargs = self.calls[path]
        # Some blocks add to their input in place.
        output = block(self.hidden.clone(), *args, **kwargs)
        hidden: Tensor = output if isinstance(output, Tensor) else output[0]
        return hidden


class _LastBlockReached(Exception):
    """Ends a recording pass, so that the head is neither loaded nor run."""


class Calibration:
    def __init__(self, checkpoint: Checkpoint, skeleton: Skeleton, device: torch.device) -> None:
        self._checkpoint, self._skeleton, self._device = checkpoint, skeleton, device
        self._model = skeleton.model
        self._targets = {key: name for key in checkpoint.tensors if (name := skeleton.target(key))}
        self._tensors = dict(checkpoint.tensors)
        # A tied table may be stored under the head's name alone.
        for layer in skeleton.layers(checkpoint):
            for name in set(layer.tied) - self._tensors.keys():
                self._targets[name], self._tensors[name] = name, self._tensors[layer.name]

    @torch.no_grad()
    def run(
        self, rows: Rows, keys: list[str], group_size: int
    ) -> Iterator[tuple[str, dict[str, Tensor]]]:
        """Yield portable int4 for those of the stored weights `keys` that the rows reach."""
        compute_buffers(self._model, self._device)
        streams = self._record(make_batches(rows, _BATCH_TOKENS, self._device, self._model))
        by_block: dict[str | None, dict[str, nn.Module]] = defaultdict(dict)
        for key in keys:
            name = self._targets[key]
            by_block[block_of(name)][key] = self._model.get_submodule(module_of(name))
        paths = list(streams[0].calls)
        while paths and paths[-1] not in by_block:
            paths.pop()
        for path in console.track(paths, "Calibrating"):
            block = self._load(path)
            for sharing, hessian in _hessians(path, block, by_block[path], streams).items():
                if not hessian.isfinite().all():
                    raise ToolError(f"the inputs of {sharing[0]} are not finite on {rows.name}")
                weights = [by_block[path][key].get_parameter("weight") for key in sharing]
                yield from _solve(dict(zip(sharing, weights, strict=True)), hessian, group_size)
            # The next block calibrates on what the quantized ones before it really produce.
            if path != paths[-1]:
                for stream in streams:
                    stream.hidden = stream.through(path, block)
            block.to("meta")

    def _load(self, path: str, recurse: bool = True) -> nn.Module:
        """Read a module's weights from the checkpoint."""
        module: nn.Module = self._model.get_submodule(path)
        tensors = {
            key: read_tensor(self._tensors[key])
            for key, name in self._targets.items()
            if (name.startswith(f"{path}.") if recurse else module_of(name) == path)
        }
        self._skeleton.load(tensors, self._device)
        for name, parameter in module.named_parameters(path, recurse):
            if parameter.is_meta:
                raise ToolError(f"{self._checkpoint.source.name} has no tensor for {name}")
        return module

    def _record(self, batches: list[Batch]) -> list[_Stream]:
        """Run the model up to its blocks, loading only those other modules that it calls."""
        modules = dict(self._model.named_modules())
        blocks = dict.fromkeys(filter(None, map(block_of, self._targets.values())))
        recorder = _Recorder(list(blocks), self._load)
        loaded: list[nn.Module] = []

        def load_first(path: str, module: nn.Module, _: object) -> None:
            if any(parameter.is_meta for parameter in module.parameters(recurse=False)):
                loaded.append(self._load(path, recurse=False))

        hooks = [
            module.register_forward_pre_hook(partial(load_first, path))
            for path, module in modules.items()
            if not block_of(f"{path}.")
        ]
        for path in blocks:
            modules[path].forward = partial(recorder.visit, path)
        streams = []
        try:
            for batch in batches:
                with suppress(_LastBlockReached):
                    self._model(**batch, use_cache=False)
                streams.append(recorder.take())
        finally:
            for hook in hooks:
                hook.remove()
            for path in blocks:
                del modules[path].forward
        for module in loaded:
            module.to_empty(device="meta", recurse=False)
        return streams


class _Recorder:
    """Stands in for every block: notes its arguments, and hands the hidden states on unchanged."""

    def __init__(self, blocks: list[str], load: Callable[[str], nn.Module]) -> None:
        self._load = load
        self._stack_sizes: dict[str, int] = defaultdict(int)
        for path in blocks:
            self._stack_sizes[module_of(path)] += 1
        self._stream: _Stream | None = None
        self._probed = False
        # What a block returns after its hidden states, in the families that return a tuple.
        self._extras: tuple[Any, ...] | None = None

    def visit(self, path: str, *args: Any, **kwargs: Any) -> Any:
        hidden, args = (args[0], args[1:]) if args else (kwargs.pop("hidden_states"), ())
        self._stream = self._stream or _Stream(hidden, {})
        unchanged = hidden is self._stream.hidden or torch.equal(hidden, self._stream.hidden)
        if not unchanged or path in self._stream.calls:
            raise _not_a_stack()
        self._stream.calls[path] = (args, kwargs)
        if len(self._stream.calls) == self._stack_sizes[module_of(path)]:
            raise _LastBlockReached
        if not self._probed:
            block = self._load(path)
            output = type(block).forward(block, hidden.clone(), *args, **kwargs)
            self._extras = None if isinstance(output, Tensor) else (None,) * (len(output) - 1)
            self._probed = True
        return hidden if self._extras is None else (hidden, *self._extras)

    def take(self) -> _Stream:
        stream, self._stream = self._stream, None
        if stream is None:
            raise _not_a_stack()
        return stream


def _not_a_stack() -> ToolError:
    return ToolError(
        "--calib needs a model that passes each block's output straight to the next, once; "
        "this one can be quantized without --calib"
    )


def _hessians(
    path: str, block: nn.Module, linears: Mapping[str, nn.Module], streams: list[_Stream]
) -> dict[tuple[str, ...], Tensor]:
    """XᵀX of each linear's inputs. Linears that read one tensor, like Q, K and V, share theirs."""
    # The input is kept with its readers, so that its id is not reused meanwhile.
    seen: dict[int, tuple[Tensor, list[str]]] = {}

    def note(key: str, _: nn.Module, args: tuple[Tensor, ...]) -> None:
        seen.setdefault(id(args[0]), (args[0], []))[1].append(key)

    hooks = [
        linear.register_forward_pre_hook(partial(note, key)) for key, linear in linears.items()
    ]
    sums: dict[tuple[str, ...], Tensor] = {}
    for stream in streams if linears else ():
        stream.through(path, block)
        for inputs, readers in seen.values():
            tokens = inputs.flatten(0, -2)
            width = tokens.shape[1]
            if (sharing := tuple(readers)) not in sums:
                sums[sharing] = tokens.new_zeros(width, width)
            # The matrix is symmetric, so strips along its upper half do.
            for start in range(0, width, _STRIP_ROWS):
                strip = slice(start, start + _STRIP_ROWS)
                sums[sharing][strip, start:].addmm_(tokens[:, strip].T, tokens[:, start:])
        seen.clear()
    for hook in hooks:
        hook.remove()
    for total in sums.values():
        total.triu_().add_(total.triu(1).T)

    uses = [key for sharing in sums for key in sharing]
    if len(uses) == len(set(uses)):
        return sums
    # Some linear was called in different company from one batch to the next.
    return {
        (key,): torch.stack([total for sharing, total in sums.items() if key in sharing]).sum(dim=0)
        for key in dict.fromkeys(uses)
    }


def _solve(
    weights: Mapping[str, Tensor], hessian: Tensor, group_size: int
) -> Iterator[tuple[str, dict[str, Tensor]]]:
    """Quantize weights that share their inputs as one matrix, and give them their new values."""
    stacked = gptq(torch.cat(list(weights.values())), hessian, group_size)
    start = 0
    for key, weight in weights.items():
        parts = {part: tensor[start : start + len(weight)] for part, tensor in stacked.items()}
        weight.copy_(restore_int4(**parts))
        start += len(weight)
        yield key, parts
