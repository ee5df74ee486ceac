"""How much an error in each weight costs at the output, from one backward pass.

Each block's inputs wait on disk between the pass forwards and the pass backwards.
"""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from functools import partial
from pathlib import Path

import torch
from torch import Tensor, nn

from ckpt_run.measuring.reference import task_of
from ckpt_run.running import products
from ckpt_run.running.loading import StreamedModel
from ckpt_run.running.stack import Batch, Stack
from ckpt_run.running.states import States
from manifest_common import Row
from manifest_common.terminal import console
from torchao_ckpt.selection.layers import PER_LAYER_TABLE
from torchao_ckpt.solver.ends import Ends, ends_for
from torchao_ckpt.solver.sums import Sensitivity, Sums


def measure(
    streamed: StreamedModel,
    rows: Sequence[Row],
    keys: Sequence[str],
    scratch: Path | None,
    seed: int,
) -> Iterator[tuple[str, Sensitivity, str]]:
    """For each of the stored weights `keys` that the rows reach, with the first of those that
    read the same input."""
    stack = Stack(streamed, repeats=True)
    with torch.no_grad(), products.rough(streamed.device):
        depths = [States.embed(stack, rows, scratch, keep=True)]
        for index in console.track(range(len(stack.paths)), "Running forwards"):
            depths.append(depths[-1].through([index]))
        streamed.release()
    ends = ends_for(stack, task_of(streamed.model), seed)
    batches, gradients = [], []
    count = sum(map(len, depths[-1].waves))
    for batch, hidden in console.track(depths.pop(), "Running the head", count):
        batches.append(batch)
        gradients.append(ends.through_head(batch, hidden.float()))
    tokens = sum(batch.inputs["input_ids"].numel() for batch in batches)

    backward = _Backward(stack)
    paths = {key: str(streamed.skeleton.target(key)).rpartition(".")[0] for key in keys}
    watches = {
        block: _Watch([key for key in keys if paths[key].startswith(f"{block}.")], ends)
        for block in stack.paths
    }
    for index in console.track(range(len(stack.paths))[::-1], "Running backwards"):
        watch = watches[stack.paths[index]]
        with ExitStack() as hooks, torch.enable_grad():
            for key in watch.sums:
                linear = streamed.model.get_submodule(paths[key])
                hooks.enter_context(linear.register_forward_hook(partial(watch.see, key)))
            for number, (batch, hidden) in enumerate(depths.pop()):
                gradients[number] = backward.through(batch, index, hidden, gradients[number])
                watch.forget_inputs()
        streamed.release()
        if stack.paths[index] in stack.paths[:index]:  # its earlier uses are still to be added
            continue
        while watch.sums:
            key, sums = watch.sums.popitem()
            if (hessian := sums.hessian()) is not None:
                found = Sensitivity(hessian, sums.rows / tokens, sums.between_rows())
                yield key, found.checked(key), watch.first_readers[key]

    for batch, gradient in zip(batches, gradients, strict=True):
        ends.through_table(batch, gradient)
    tables = dict(ends.tables())
    if backward.table:
        tables[backward.table] = Sensitivity(backward.table_hessian(), ends.uses())
    yield from ((key, found.checked(key), key) for key, found in tables.items() if key in keys)


class _Watch:
    """The linears of one block."""

    def __init__(self, keys: Sequence[str], ends: Ends) -> None:
        self._coherence = ends.coherence
        self.sums = {key: Sums(ends.relates_rows) for key in keys}
        self.first_readers: dict[str, str] = {}
        self._inputs: list[tuple[Tensor, str]] = []

    def see(self, key: str, _: nn.Module, args: tuple[Tensor, ...], output: Tensor) -> None:
        self._inputs.append((args[0], key))
        first = next(reader for x, reader in self._inputs if x is args[0])
        self.first_readers.setdefault(key, first)
        output.requires_grad_()  # DeBERTa also projects its distances, which no text reaches
        output.register_hook(partial(self.sums[key].add_linear, args[0].detach(), self._coherence))

    def forget_inputs(self) -> None:
        self._inputs.clear()


class _Backward:
    """A block's backward pass, with what Gemma 4 hands a block beside the hidden states.

    That is its slice of a second token table, and keys and values that an earlier block made.
    """

    def __init__(self, stack: Stack) -> None:
        self._stack, self.table = stack, ""
        for name, key in stack.streamed.keys.items():
            if name.endswith(f"{PER_LAYER_TABLE}.weight"):
                self.table = key
        self._slices = [Sums() for _ in stack.paths]

    def through(self, batch: Batch, index: int, hidden: Tensor, gradient: Tensor) -> Tensor:
        hidden = hidden.detach().requires_grad_()
        args, kwargs = batch.calls[index]
        own = args[0].requires_grad_() if self.table else None
        shared = kwargs.get("shared_kv_states") or {}
        read = [part.requires_grad_() for pair in shared.values() for part in pair]
        with products.rough(hidden.device):
            outputs, gradients = [self._stack.run(batch, hidden, [index])], [gradient]
        for old, new in zip(read, (part for pair in shared.values() for part in pair), strict=True):
            if new is not old and old.grad is not None:  # this block made them
                outputs.append(new)
                gradients.append(old.grad)
        with products.ordered_sums(hidden.device):
            torch.autograd.backward(outputs, gradients)
        if own is not None:
            self._slices[index].add_lookup(own.grad.float())
            own.grad = None
        assert hidden.grad is not None
        return hidden.grad

    def table_hessian(self) -> Tensor:
        body = self._stack.streamed.body
        scale = float(getattr(body, PER_LAYER_TABLE).embed_scale * body.per_layer_input_scale)
        blocks = (sums.products() * scale**2 / sums.tokens for sums in self._slices)
        return torch.as_tensor(torch.block_diag(*blocks))
