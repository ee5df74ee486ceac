"""A transformers model as a stack of layers that can be run one at a time, in any subset.

The arguments that the model hands each layer (masks, rotary tables) are recorded once per batch
and replayed, so no family's forward pass is rewritten here.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from itertools import groupby
from typing import Any

import torch
from torch import Tensor, nn

from ckpt_prune.scoring.calibration import Tokens
from manifest_common.errors import ToolError

_Call = tuple[tuple[Any, ...], dict[str, Any]]

BATCH_TOKENS = 1024


@dataclass(frozen=True)
class Batch:
    """Rows of one length, so that nothing is padded."""

    ids: Tensor  # [rows, tokens]
    embedded: Tensor  # [rows, tokens, hidden]: the input of layer 0
    calls: Sequence[_Call]  # each layer's other arguments


class Stack:
    """The text layers of a loaded model."""

    def __init__(self, model: Any, depth: int, causal: bool) -> None:
        self.model = model
        self.causal = causal
        self.layers = _find_layers(model, depth)
        self._returns_tuple = [False] * depth
        self._check_replay()

    def batches(self, rows: Iterable[Tokens]) -> list[Batch]:
        """Group rows by length and record what the model passes to its layers for them."""
        batches = []
        for length, same in groupby(sorted(rows, key=_length), _length):
            group, size = list(same), max(1, BATCH_TOKENS // length)
            batches += [self._record(group[i : i + size]) for i in range(0, len(group), size)]
        return batches

    def run(self, batch: Batch, hidden: Tensor, layers: Iterable[int]) -> Tensor:
        """Pass hidden states through the given layers."""
        for index in layers:
            args, kwargs = batch.calls[index]
            hidden = _hidden(self.layers[index](hidden, *args, **kwargs))
        return hidden

    def log_probs(self, hidden: Tensor) -> Tensor:
        """Apply whatever follows the last layer (norm, head, soft cap) to `[tokens, hidden]`."""
        # Each token is a row of its own, which no table of positions is too short for.
        ids = torch.ones(len(hidden), 1, dtype=torch.long, device=hidden.device)
        with self._bypassed(lambda *_, **__: hidden[:, None]):
            logits: Tensor = self.model(input_ids=ids, use_cache=False).logits[:, 0]
        return logits.float().log_softmax(-1)

    def _record(self, rows: Sequence[Tokens]) -> Batch:
        inputs = {
            name: torch.tensor([row[name] for row in rows], device=self.model.device)
            for name in rows[0]
            # A decoder would read token types as words (GPT-2) or as image markers (Gemma 3).
            if name == "input_ids" or (not self.causal and any(any(row[name]) for row in rows))
        }
        seen: list[tuple[Tensor, _Call]] = []

        def note(hidden_states: Tensor, *args: Any, **kwargs: Any) -> Tensor:
            seen.append((hidden_states, (args, kwargs)))
            return hidden_states

        with self._bypassed(note):
            self.model.base_model(**inputs, use_cache=False)
        return Batch(inputs["input_ids"], seen[0][0], [call for _, call in seen])

    @contextmanager
    def _bypassed(self, stand_in: Callable[..., Tensor]) -> Iterator[None]:
        def forward(index: int, *args: Any, **kwargs: Any) -> Any:
            hidden = stand_in(*args, **kwargs)
            return (hidden, None) if self._returns_tuple[index] else hidden

        for index, layer in enumerate(self.layers):
            layer.forward = partial(forward, index)
        try:
            yield
        finally:
            for layer in self.layers:
                del layer.forward

    def _check_replay(self) -> None:
        """Refuse a model whose layers exchange more than their hidden states."""
        outputs: list[Any] = []
        hooks = [
            layer.register_forward_hook(lambda _, __, output: outputs.append(output))
            for layer in self.layers
        ]
        probe = [1, 2, 3, 4]
        self.model.base_model(
            input_ids=torch.tensor([probe], device=self.model.device), use_cache=False
        )
        for hook in hooks:
            hook.remove()
        if len(outputs) == len(self.layers):
            self._returns_tuple = [isinstance(output, tuple) for output in outputs]
            expected = _hidden(outputs[-1]).float()
            if not expected.isfinite().all():
                raise ToolError("the model computes NaN or infinity; its weights are damaged")
            batch = self._record([{"input_ids": probe}])
            replayed = self.run(batch, batch.embedded, range(len(self.layers))).float()
            if (replayed - expected).norm() <= 0.01 * expected.norm():
                return
        raise ToolError(
            f"{type(self.model).__name__} does not run its layers one after another on a single "
            "hidden state, so they cannot be scored; cut by position with --layers"
        )


def _length(row: Tokens) -> int:
    return len(row["input_ids"])


def _hidden(output: Any) -> Tensor:
    hidden: Tensor = output[0] if isinstance(output, tuple) else output
    return hidden


def _find_layers(model: Any, depth: int) -> nn.ModuleList:
    text = getattr(model.base_model, "language_model", model.base_model)
    lists = [
        (name.count("."), module)
        for name, module in text.named_modules()
        if isinstance(module, nn.ModuleList) and len(module) == depth
    ]
    if not lists:
        raise ToolError(f"{type(model).__name__} has no list of {depth} layers to score")
    return min(lists, key=lambda found: found[0])[1]
