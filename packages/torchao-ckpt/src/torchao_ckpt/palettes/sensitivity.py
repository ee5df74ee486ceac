"""How much an error in each weight costs at the output, from one backward pass.

An error `e` in row r of a matrix adds about `rows[r] * e @ hessian @ e / 2` to the mean KL. The
gradients are those of labels that the model draws itself, which makes this its Fisher information.
Each block's inputs wait on disk between the pass forwards and the pass backwards.
"""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import torch
from torch import Tensor, nn

from ckpt_run.rounding.feedback import add_products, mirror
from ckpt_run.running.heads import token_logits
from ckpt_run.running.loading import StreamedModel
from ckpt_run.running.stack import Batch, Stack
from ckpt_run.running.states import States
from manifest_common import Row, ToolError
from manifest_common.terminal import console
from torchao_ckpt.selection.layers import PER_LAYER_TABLE

# A token counts for at most this many average ones, so that a few cannot decide the rounding.
_CLIP = 5.0
_LOGITS = 2**24
_HEAD_ROWS = 2**21  # values


@dataclass(frozen=True)
class Sensitivity:
    hessian: Tensor
    rows: Tensor


class _Sums:
    def __init__(self) -> None:
        self.tokens, self.weight = 0, 0.0
        self.products = self.rows = torch.zeros(())

    def add(self, inputs: Tensor, weights: Tensor, rows: Tensor) -> None:
        if not self.tokens:
            self.products = inputs.new_zeros(inputs.shape[1], inputs.shape[1])
        add_products(self.products, inputs * weights.sqrt()[:, None])
        self.rows = self.rows + rows
        self.tokens, self.weight = self.tokens + len(inputs), self.weight + float(weights.sum())

    def add_gradient(self, inputs: Tensor, gradient: Tensor) -> None:
        squares = gradient.flatten(0, -2).square()
        weights = squares.sum(1)
        self.add(inputs.flatten(0, -2), weights.clamp(max=_CLIP * weights.mean()), squares.sum(0))


def head_positions(vocabulary: int) -> int:
    """How many have their logits held at once."""
    return max(64, _LOGITS // vocabulary)


def measure(
    streamed: StreamedModel,
    rows: Sequence[Row],
    keys: Sequence[str],
    scratch: Path | None,
    seed: int,
) -> Iterator[tuple[str, Sensitivity]]:
    """For each of the stored weights `keys` that the rows reach."""
    stack = Stack(streamed)
    with torch.no_grad():
        depths = [States.embed(stack, rows, scratch, keep=True)]
        for index in console.track(range(len(stack.paths)), "Running forwards"):
            depths.append(depths[-1].through([index]))
        streamed.release()
    tables = _Tables(streamed, stack, seed)
    batches = sum(map(len, depths[-1].waves))
    gradients = [
        tables.through_head(batch, hidden)
        for batch, hidden in console.track(depths.pop(), "Running the head", batches)
    ]
    total = tables.head.tokens

    backward = _Backward(stack)
    paths = {key: str(streamed.skeleton.target(key)).rpartition(".")[0] for key in keys}
    for index in console.track(range(len(stack.paths))[::-1], "Running backwards"):
        sums = {key: _Sums() for key in keys if paths[key].startswith(f"{stack.paths[index]}.")}
        with ExitStack() as hooks, torch.enable_grad():
            for key, each in sums.items():
                linear = streamed.model.get_submodule(paths[key])
                hooks.enter_context(linear.register_forward_hook(partial(_watch, each)))
            for number, (batch, hidden) in enumerate(depths.pop()):
                gradients[number] = backward.through(batch, index, hidden, gradients[number])
        streamed.release()
        while sums:
            key, each = sums.popitem()
            if each.weight:
                hessian = mirror(each.products).div_(each.weight)
                yield key, _finite(key, hessian, each.rows / total)
    yield from tables.finish(gradients, keys)
    if backward.table in keys:
        uses = tables.head.rows / tables.head.rows.sum()
        yield backward.table, _finite(backward.table, backward.table_hessian(), uses)


class _Backward:
    """A block's backward pass, with what Gemma 4 hands a block beside the hidden states.

    That is its slice of a second token table, and keys and values that an earlier block made.
    """

    def __init__(self, stack: Stack) -> None:
        self._stack, self.table = stack, ""
        for name, key in stack.streamed.keys.items():
            if name.endswith(f"{PER_LAYER_TABLE}.weight"):
                self.table = key
        self._slices = [_Sums() for _ in stack.paths]

    def through(self, batch: Batch, index: int, hidden: Tensor, gradient: Tensor) -> Tensor:
        hidden = hidden.detach().requires_grad_()
        args, kwargs = batch.calls[index]
        own = args[0].requires_grad_() if self.table else None
        shared = kwargs.get("shared_kv_states") or {}
        read = [part.requires_grad_() for pair in shared.values() for part in pair]
        outputs, gradients = [self._stack.run(batch, hidden, [index])], [gradient]
        for old, new in zip(read, (part for pair in shared.values() for part in pair), strict=True):
            if new is not old and old.grad is not None:  # this block made them
                outputs.append(new)
                gradients.append(old.grad)
        torch.autograd.backward(outputs, gradients)
        if own is not None:
            _add_lookup(self._slices[index], own.grad)
            own.grad = None
        assert hidden.grad is not None
        return hidden.grad

    def table_hessian(self) -> Tensor:
        body = self._stack.streamed.body
        scale = float(getattr(body, PER_LAYER_TABLE).embed_scale * body.per_layer_input_scale)
        blocks = (mirror(sums.products) * scale**2 / sums.tokens for sums in self._slices)
        return torch.as_tensor(torch.block_diag(*blocks))


def _add_lookup(sums: _Sums, gradient: Tensor) -> None:
    """The gradient at rows that were looked up in a table."""
    flat = gradient.flatten(0, -2)
    sizes = flat.square().sum(1).clamp(min=1e-30)
    sums.add(flat, (_CLIP * sizes.mean() / sizes).clamp(max=1), torch.zeros(()))


def _watch(sums: _Sums, _: nn.Module, args: tuple[Tensor, ...], output: Tensor) -> None:
    output.register_hook(partial(sums.add_gradient, args[0].detach()))


def _finite(key: str, hessian: Tensor, rows: Tensor) -> Sensitivity:
    if not (hessian.isfinite().all() and rows.isfinite().all()):
        raise ToolError(f"the inputs or gradients of {key} are not finite on the calibration rows")
    return Sensitivity(hessian, rows)


class _Tables:
    """The head and the token table. A token's row counts as often as the token is likely."""

    def __init__(self, streamed: StreamedModel, stack: Stack, seed: int) -> None:
        self._streamed, self._stack = streamed, stack
        self._generator = torch.Generator().manual_seed(seed)
        names = {module: f"{path}.weight" for path, module in streamed.model.named_modules()}
        table = names[streamed.model.get_input_embeddings()]
        head = names[streamed.model.get_output_embeddings()]
        self._table, self._head = streamed.keys[table], streamed.keys[head]
        if head in streamed.skeleton.ties[table]:
            self._head = self._table  # some checkpoints store a tied weight under both names
        self._size, width = streamed.stored.shapes[self._head]
        step = max(1, _HEAD_ROWS // width)
        self._spans = [slice(start, start + step) for start in range(0, self._size, step)]
        self.head = _Sums()

    def _read(self, key: str, rows: slice) -> Tensor:
        return self._streamed.stored.read(key, [rows]).to(self._streamed.device, torch.float32)

    def through_head(self, batch: Batch, hidden: Tensor) -> Tensor:
        """The gradient at the last block's output. By hand: autograd would hold the whole head."""
        with torch.enable_grad():
            final = self._stack.finish(batch, hidden.requires_grad_())
        states, pieces = final.detach().flatten(0, -2), []
        ids = batch.inputs["input_ids"].flatten()
        step = head_positions(self._size)
        for part, seen in zip(states.split(step), ids.split(step), strict=True):
            logits = token_logits(self._streamed, part)
            scale = _slope(
                part @ self._read(self._head, self._spans[0]).T, logits[:, self._spans[0]]
            )
            chances = logits.softmax(-1)
            del logits
            if not chances.isfinite().all():
                raise ToolError("the model computes NaN or infinity; its weights are damaged")
            uses = chances.sum(0).index_add_(0, seen, chances.new_ones(len(seen)))
            doubt = (1 - torch.linalg.vector_norm(chances, dim=1).square()).clamp(min=0)
            self.head.add(part * scale, doubt, uses)
            draws = torch.rand(len(part), 1, generator=self._generator).to(part.device)
            labels = torch.searchsorted(chances.cumsum(1), draws).clamp(max=self._size - 1)
            chances.scatter_add_(1, labels, -torch.ones_like(draws))
            gradient = torch.zeros_like(part)
            for rows in self._spans:
                head = self._read(self._head, rows)
                gradient = torch.addmm(gradient, chances[:, rows], head, alpha=scale)
            pieces.append(gradient)
        return torch.autograd.grad(final, hidden, torch.cat(pieces).view_as(final))[0]

    @torch.no_grad()
    def finish(
        self, gradients: Sequence[Tensor], keys: Sequence[str]
    ) -> Iterator[tuple[str, Sensitivity]]:
        ids = torch.arange(min(self._size, 64), device=self._streamed.device)[:, None]
        embedded = self._stack.record({"input_ids": ids}).embedded[:, 0]
        scale, lookup = _slope(self._read(self._table, slice(len(ids))), embedded), _Sums()
        for gradient in gradients:
            _add_lookup(lookup, gradient * scale)
        hessians: dict[str, Tensor] = {}  # a tied table gets both
        for key, sums in ((self._head, self.head), (self._table, lookup)):
            hessians[key] = mirror(sums.products) / sums.tokens + hessians.get(key, 0)
        for key, hessian in hessians.items():
            if key in keys:
                yield key, _finite(key, hessian, self.head.rows / self.head.rows.sum())


def _slope(x: Tensor, y: Tensor) -> float:
    """The factor that a family applies between the two, whatever its config calls it."""
    if x.shape != y.shape:
        raise ToolError("palettes need a token table and a head as wide as the hidden states")
    x, y = x - x.mean(0), (y - y.mean(0)).nan_to_num(0, 0, 0)
    spread = float(x.square().sum())
    return float((x * y).sum()) / spread if spread else 1.0
