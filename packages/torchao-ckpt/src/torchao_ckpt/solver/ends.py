"""What lies before and after the blocks: the token table, and the head that defines the loss.

A head gives random gradients whose covariance is the curvature of its loss, which for a KL is the
Fisher information. Random signs have far less variance than labels drawn from the model.
"""

from collections.abc import Iterator
from typing import Protocol

import torch
from torch import Tensor, nn

from ckpt_run.measuring.fidelity import Task, gives_scores
from ckpt_run.model.pooling import Pooling, read_pooling
from ckpt_run.running import products
from ckpt_run.running.heads import Pooler, token_logits
from ckpt_run.running.stack import Batch, Stack
from manifest_common import ToolError
from torchao_ckpt.solver.sums import Sensitivity, Sums

_LOGITS = 2**24
_HEAD_ROWS = 2**21  # values
# A classifier is sure of most of the built-in text, and will be less so of other text.
_TEMPERATURE = 2.0
# Vocabularies list tokens roughly by how common they are, after about so many that are not words.
_BEFORE_WORDS = 2000


class Ends(Protocol):
    coherence: float  # as `Sums.add_linear` takes it
    relates_rows: bool  # as `Sums` takes it

    def through_head(self, batch: Batch, hidden: Tensor) -> Tensor:
        """The gradient at the last block's output."""

    def through_table(self, batch: Batch, gradient: Tensor) -> None:
        """Given the gradient at the first block's input."""

    def uses(self) -> Tensor:
        """Each token's share."""

    def tables(self) -> Iterator[tuple[str, Sensitivity]]:
        """By stored name."""


def ends_for(stack: Stack, task: Task, seed: int) -> Ends:
    generator = torch.Generator().manual_seed(seed)
    if task == "causal":
        return _LanguageEnds(stack, generator)
    return _EncoderEnds(stack, task, generator)


def head_positions(vocabulary: int) -> int:
    """How many have their logits held at once."""
    return max(64, _LOGITS // vocabulary)


def _signs(like: Tensor, generator: torch.Generator) -> Tensor:
    """Each row is the one before it, moved by one: drawing them all would take longer."""
    rows, width = like.flatten(0, -2).shape
    drawn = torch.randint(2, (rows + width,), generator=generator).to(like) * 2 - 1
    return drawn.as_strided((rows, width), (1, 1)).reshape(like.shape)


def _softmax_gradient(chances: Tensor, generator: torch.Generator) -> Tensor:
    """At the logits. Its covariance is `diag(p) - p pᵀ`."""
    noise = chances.sqrt().mul_(_signs(chances, generator))
    return noise.addcmul_(chances, noise.sum(-1, keepdim=True), value=-1)


def _require_finite(outputs: Tensor) -> None:
    if not outputs.isfinite().all():
        raise ToolError("the model computes NaN or infinity; its weights are damaged")


def _parameter_name(stack: Stack, module: nn.Module) -> str:
    return next(f"{path}.weight" for path, m in stack.streamed.model.named_modules() if m is module)


class _LanguageEnds:
    """A token's row counts as often as the token is likely."""

    coherence, relates_rows = 0.3, False

    def __init__(self, stack: Stack, generator: torch.Generator) -> None:
        self._streamed = streamed = stack.streamed
        self._generator = generator
        table = _parameter_name(stack, streamed.model.get_input_embeddings())
        head = _parameter_name(stack, streamed.model.get_output_embeddings())
        self._table, self._head = streamed.keys[table], streamed.keys[head]
        if head in streamed.skeleton.ties[table]:
            self._head = self._table  # some checkpoints store a tied weight under both names
        self._size, width = streamed.stored.shapes[self._head]
        step = max(1, _HEAD_ROWS // width)
        self._spans = [slice(start, start + step) for start in range(0, self._size, step)]
        self._stack, self._predicted, self._looked_up = stack, Sums(), Sums()

        ids = torch.arange(min(self._size, 64), device=streamed.device)[:, None]
        with torch.no_grad():
            embedded = stack.record({"input_ids": ids}).embedded[:, 0]
        self._table_scale = _slope(self._read(self._table, slice(len(ids))), embedded)

    def _read(self, key: str, rows: slice, dtype: torch.dtype = torch.float32) -> Tensor:
        return self._streamed.stored.read(key, [rows]).to(self._streamed.device, dtype)

    def through_head(self, batch: Batch, hidden: Tensor) -> Tensor:
        """By hand: autograd would hold the whole head."""
        with torch.enable_grad():
            final = self._stack.finish(batch, hidden.requires_grad_())
        states, ids = final.detach().flatten(0, -2), batch.inputs["input_ids"].flatten()
        step = head_positions(self._size)
        pieces = list(map(self._gradient, states.split(step), ids.split(step)))
        return torch.autograd.grad(final, hidden, torch.cat(pieces).view_as(final))[0]

    def _gradient(self, states: Tensor, seen: Tensor) -> Tensor:
        with products.rough(self._streamed.device):
            logits = token_logits(self._streamed, states)
            plain = products.linear(states, self._read(self._head, self._spans[0]))
        scale = _slope(plain.float(), logits[:, self._spans[0]])
        chances = logits.softmax(-1)
        del logits
        uses = chances.sum(0).index_add_(0, seen, chances.new_ones(len(seen)))
        _require_finite(uses)
        doubt = (1 - torch.linalg.vector_norm(chances, dim=1).square()).clamp(min=0)
        self._predicted.add(states * scale, doubt, uses)
        at_logits, gradient = _softmax_gradient(chances, self._generator), torch.zeros_like(states)
        for rows in self._spans:
            head = self._read(self._head, rows, plain.dtype)
            gradient += products.matmul(at_logits[:, rows].to(head.dtype), head)
        return gradient * scale

    def through_table(self, batch: Batch, gradient: Tensor) -> None:
        self._looked_up.add_lookup(gradient * self._table_scale)

    def uses(self) -> Tensor:
        return self._predicted.rows / self._predicted.rows.sum()

    def tables(self) -> Iterator[tuple[str, Sensitivity]]:
        hessians: dict[str, Tensor] = {}  # a tied table gets both
        for key, sums in ((self._head, self._predicted), (self._table, self._looked_up)):
            hessians[key] = sums.products() / sums.tokens + hessians.get(key, 0)
        return ((key, Sensitivity(hessian, self.uses())) for key, hessian in hessians.items())


def _slope(x: Tensor, y: Tensor) -> float:
    """The factor that a family applies between the two, whatever its config calls it."""
    if x.shape != y.shape:
        raise ToolError("this type needs a token table and a head as wide as the hidden states")
    x, y = x - x.mean(0), (y - y.mean(0)).nan_to_num(0, 0, 0)
    spread = float(x.square().sum())
    return float((x * y).sum()) / spread if spread else 1.0


class _EncoderEnds:
    """The loss is an embedding's angle, a score's squared error, or the KL of the classes."""

    coherence, relates_rows = 0.8, True

    def __init__(self, stack: Stack, task: Task, generator: torch.Generator) -> None:
        self._stack, self._generator = stack, generator
        streamed = stack.streamed
        config = streamed.model.config
        if getattr(config, "pad_token_id", None) is None:
            config.pad_token_id = -1  # or a classifier would refuse more than one row at a time
        self._pool = None
        if task == "embed":
            self._pool = Pooler(read_pooling(streamed.checkpoint.source) or Pooling())
        independent = getattr(config, "problem_type", None) == "multi_label_classification"
        self._has_softmax = not (independent or gives_scores(config.to_dict(), task))
        self._table = streamed.model.get_input_embeddings()
        self._looked_up = Sums()
        self._counts = torch.zeros(len(self._table.weight), device=streamed.device)

    @torch.enable_grad()
    def through_head(self, batch: Batch, hidden: Tensor) -> Tensor:
        hidden.requires_grad_()
        if self._pool:
            outputs = nn.functional.normalize(self._pool(self._stack.finish(batch, hidden)))
        else:
            outputs = self._stack.logits(batch, hidden)
        _require_finite(outputs)
        if self._has_softmax and not self._pool:
            chances = (outputs.detach() / _TEMPERATURE).softmax(-1)
            gradient = _softmax_gradient(chances, self._generator)
        else:
            gradient = _signs(outputs.detach(), self._generator)
        return torch.autograd.grad(outputs, hidden, gradient)[0]

    @torch.enable_grad()
    def through_table(self, batch: Batch, gradient: Tensor) -> None:
        """Positions and a norm lie between the table and the first block."""
        found: list[Tensor] = []

        def watch(_: nn.Module, __: object, rows: Tensor) -> Tensor:
            found.append(rows.detach().requires_grad_())
            return found[-1].clone()  # some families add to it in place

        with self._table.register_forward_hook(watch):
            embedded = self._stack.record(batch.inputs).embedded
        self._looked_up.add_lookup(torch.autograd.grad(embedded, found[0], gradient)[0])
        ids = batch.inputs["input_ids"].flatten()
        self._counts.index_add_(0, ids, self._counts.new_ones(len(ids)))

    def uses(self) -> Tensor:
        """The rows hold few of the tokens, so half of each share follows Zipf's law."""
        places = torch.arange(len(self._counts), device=self._counts.device)
        usual = 1 / (places + _BEFORE_WORDS)
        return (self._counts / self._counts.sum() + usual / usual.sum()) / 2

    def tables(self) -> Iterator[tuple[str, Sensitivity]]:
        key = self._stack.streamed.keys[_parameter_name(self._stack, self._table)]
        yield key, Sensitivity(self._looked_up.products() / self._looked_up.tokens, self.uses())
