"""A model as a stack of layers that can be run one at a time, in any subset.

The arguments that the model hands each layer (masks, rotary tables) are recorded once per batch
and replayed, so no family's forward pass is rewritten here.
"""

from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ckpt_run.running.batches import Inputs, require_token_input
from ckpt_run.running.loading import StreamedModel
from ckpt_run.running.modules import forward_replaced
from manifest_common import ToolError

_Call = tuple[tuple[Any, ...], dict[str, Any]]


class NotAStack(ToolError):
    """The model's layers exchange more than one hidden state, or are not run once each."""


@dataclass(frozen=True)
class Batch:
    """Rows of one length, so that nothing is padded."""

    inputs: Inputs
    embedded: Tensor  # the input of layer 0, in most families [rows, tokens, hidden]
    calls: Sequence[_Call]  # each layer's other arguments


class Stack:
    """`paths` names the text layers, in the order in which they run.

    With `repeats`, one may be there several times, as in ALBERT.
    """

    @torch.no_grad()
    def __init__(self, streamed: StreamedModel, repeats: bool = False) -> None:
        require_token_input(streamed.model)
        self.streamed = streamed
        probe = {"input_ids": torch.arange(1, 5, device=streamed.device)[None]}
        seen: list[tuple[str, Any]] = []
        with ExitStack() as hooks:
            for path, block in streamed.blocks.items():
                hooks.enter_context(
                    block.register_forward_hook(lambda _, __, out, p=path: seen.append((p, out)))
                )
            expected = streamed.body(**probe, use_cache=False)[0].float()
        if not expected.isfinite().all():
            raise ToolError("the model computes NaN or infinity; its weights are damaged")
        lists = Counter(path.rpartition(".")[0] for path, _ in seen)
        main = max(lists, key=lists.__getitem__, default=None)
        seen = [(path, out) for path, out in seen if path.rpartition(".")[0] == main]
        self.paths = [path for path, _ in seen]
        # What a layer returns after its hidden states, in the families that return a tuple.
        self._extras = [None if isinstance(out, Tensor) else len(out) - 1 for _, out in seen]
        if seen and (repeats or len(set(self.paths)) == len(seen)):
            batch = self.record(probe)
            replayed = self.finish(batch, self.run(batch, batch.embedded, range(len(seen))))
            if (replayed - expected).norm() <= 0.01 * expected.norm():
                return
        raise NotAStack(
            f"{type(streamed.model).__name__} does not run its layers one after another on a "
            "single hidden state"
        )

    def record(self, inputs: Inputs) -> Batch:
        seen: list[tuple[Tensor, _Call]] = []

        def note(hidden_states: Tensor, *args: Any, **kwargs: Any) -> Tensor:
            seen.append((hidden_states, (args, kwargs)))
            return hidden_states

        self._bypass(inputs, note)
        return Batch(inputs, seen[0][0], [call for _, call in seen])

    def run(self, batch: Batch, hidden: Tensor, layers: Iterable[int]) -> Tensor:
        """Pass hidden states through the given layers."""
        for index in layers:
            args, kwargs = batch.calls[index]
            # Some layers add to their input in place.
            output = self.streamed.blocks[self.paths[index]](hidden.clone(), *args, **kwargs)
            hidden = output if isinstance(output, Tensor) else output[0]
        return hidden

    def finish(self, batch: Batch, hidden: Tensor) -> Tensor:
        """Apply what follows the last layer and precedes the head, such as the final norm."""
        return self._bypass(batch.inputs, lambda *_, **__: hidden)

    def logits(self, batch: Batch, hidden: Tensor) -> Tensor:
        """Apply all that follows the last layer, with a classifier's pooler and head."""
        return self._bypass(batch.inputs, lambda *_, **__: hidden, whole=True)

    def _bypass(
        self, inputs: Inputs, stand_in: Callable[..., Tensor], whole: bool = False
    ) -> Tensor:
        def forward(extras: int | None, /, *args: Any, **kwargs: Any) -> Any:
            hidden = stand_in(*args, **kwargs)
            return hidden if extras is None else (hidden, *[None] * extras)

        with ExitStack() as stack:
            for path, extras in zip(self.paths, self._extras, strict=True):
                block = self.streamed.blocks[path]
                stack.enter_context(forward_replaced(block, partial(forward, extras)))
            run = self.streamed.model if whole else self.streamed.body
            states: Tensor = run(**inputs, use_cache=False)[0]
        return states
