"""Running token rows through a package, whatever its interface and backend."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import chain, tee
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np

from coreml_run.engine.runner import Runner
from coreml_run.feeding.tokens import Call, RowLike, TokenLayout, token_layout
from coreml_run.mlpackage.graph import Array
from manifest_common.errors import InputError

_layouts: WeakKeyDictionary[Runner, TokenLayout] = WeakKeyDictionary()
# These hold a row for each position. Any other state sums up all tokens so far.
_CACHE = re.compile(r"(key|value|kv).*cache", re.IGNORECASE)


class Session:
    """One sequence through a language model: a prefill, further chunks, single tokens."""

    def __init__(self, model: Runner) -> None:
        self.model = model
        self.layout = _layout_of(model)
        if not self.layout.is_language_model:
            raise InputError(f"{model.package.name} is an encoder, not a language model")
        self.context = self.layout.context
        self.running_states = [n for n in model.function.states if not _CACHE.search(n)]
        self.rewinds_freely = not self.running_states
        bundle = model.package.bundle
        self.rope_switch: int | None = bundle.metadata.get("rope_switch_length") if bundle else None
        self.reset()

    @property
    def tokens(self) -> tuple[int, ...]:
        """The tokens that have been fed."""
        return tuple(self._ids)

    @property
    def position(self) -> int:
        """How many tokens have been fed."""
        return len(self._ids)

    def reset(self) -> None:
        self._ids: list[int] = []
        self._state = self.model.make_state()
        self._mark: tuple[int, dict[str, Array]] | None = None

    def mark(self) -> None:
        """Keep a copy of the running states, so that `rewind` can come back to this position."""
        self._mark = self.position, {n: self._state.read_state(n) for n in self.running_states}

    def rewind(self, position: int) -> None:
        """Forget the tokens from `position` on. Running states go further: to the mark, or to 0."""
        if not self.running_states:
            del self._ids[position:]
        elif self._mark and self._mark[0] <= position:
            del self._ids[self._mark[0] :]
            for name, value in self._mark[1].items():
                self._state.write_state(name, value)
        else:
            self.reset()

    def feed(self, ids: Sequence[int] | Array) -> Array:
        """Append tokens, and return their logits as [tokens, vocabulary].

        A package exported with `--logits last` gives one row for each call that it took.
        """
        return _concatenated(list(self.slabs(ids)))

    def logits(self, ids: Sequence[int], skip: int = 0) -> Iterator[Array]:
        """`slabs`, with a row for each token after the first `skip`, whatever the export."""
        if self.layout.output not in self.layout.pooled_outputs:
            return self.slabs(ids, skip)
        if skip:
            self.slabs(ids[:skip], skip)
        return (slab for token in ids[skip:] for slab in self.slabs([token]))

    def slabs(self, ids: Sequence[int] | Array, skip: int = 0) -> Iterator[Array]:
        """`feed`, with the logits in consecutive parts that are made as they are asked for."""
        new = [int(token) for token in ids]
        if not new:
            raise InputError("there are no tokens to feed")
        if self.position + len(new) > self.context:
            raise InputError(
                f"{self.position + len(new):,} tokens do not fit the context of {self.context:,}"
            )
        if self.layout.is_stateful:
            calls, first = self.layout.chunks(new, self.position), skip
        else:
            calls, first = [self.layout.call(self._ids + new)], self.position + skip
        parts = []
        for call in calls:
            size = int(call.real.sum())
            part = _slabs(self.model, call, self._state, self.layout.output, min(first, size))
            if first < size:
                parts.append(part)
            first = max(first - size, 0)
        self._ids += new
        return chain.from_iterable(parts)


def row_slabs(
    model: Runner, row: RowLike, steps: int = 0, output: str | None = None
) -> Iterator[Array]:
    """The logits, or another `output`, for each token of a row, in consecutive [positions, width].

    A stateful model takes the last `steps` tokens one at a time.
    """
    layout, state = _layout_of(model), model.make_state()
    output = output or layout.output
    if output in layout.pooled_outputs:
        steps = layout.context  # a model that scores only its last token is given each alone
    for call in layout.calls(row, steps):
        missing = int(call.real.sum())
        for slab in _slabs(model, call, state, output):
            missing -= len(slab)
            yield slab
        if missing:
            raise InputError(f"{model.package.name} does not give {output!r} for each token")


def _slabs(model: Runner, call: Call, state: Any, output: str, first: int = 0) -> Iterator[Array]:
    """Make one call. Where the backend allows, its head runs only as the result is read."""
    first = 0 if output in _layout_of(model).pooled_outputs else first
    split: Callable[..., Iterator[Array] | None] | None = getattr(model, "predict_slabs", None)
    if split and (slabs := split(call.inputs, state, output, slice(first, int(call.real.sum())))):
        return slabs
    values = run_calls(model, [call], state)[output]
    return iter([values.reshape(-1, values.shape[-1])[first:]])


def run_row(model: Runner, row: RowLike) -> Array:
    """A row's main output on a fresh state: [tokens, width] if it has one per token, or [width]."""
    layout = _layout_of(model)
    return np.asarray(run_calls(model, layout.calls(row), model.make_state())[layout.output])


def run_rows(model: Runner, rows: Iterable[RowLike]) -> Iterator[dict[str, Any]]:
    """`run_calls` for each row, lazily. Several share a pass where the backend can do that."""
    layout, predict_each = _layout_of(model), getattr(model, "predict_each", None)
    if predict_each is None or model.function.states or layout.is_language_model:
        return (run_calls(model, layout.calls(row), model.make_state()) for row in rows)
    ahead, calls = tee(call for row in rows for call in layout.calls(row))
    outputs = predict_each(call.inputs for call in ahead)
    return (_joined(model, [pair]) for pair in zip(calls, outputs, strict=True))


def run_calls(model: Runner, calls: Iterable[Call], state: Any) -> dict[str, Any]:
    """Every output over a row's calls, without the batch axis and the padded positions."""
    return _joined(model, ((call, model.predict(call.inputs, state)) for call in calls))


def _joined(model: Runner, made: Iterable[tuple[Call, dict[str, Any]]]) -> dict[str, Any]:
    results: dict[str, Any] = {}
    per_token: dict[str, list[Array]] = {}
    layout = _layout_of(model)
    for call, outputs in made:
        for name, value in outputs.items():
            results[name] = value
            if isinstance(value, np.ndarray):
                results[name], over_tokens = layout.trim(name, value, call)
                if over_tokens:
                    per_token.setdefault(name, []).append(results[name])
    for name, parts in per_token.items():
        results[name] = _concatenated(parts)
    return {name: results[name] for name in model.function.outputs}


def _concatenated(parts: list[Array]) -> Array:
    """One part is not copied: a prefill's logits are tens of megabytes."""
    return parts[0] if len(parts) == 1 else np.concatenate(parts)


def _layout_of(model: Runner) -> TokenLayout:
    if model not in _layouts:
        _layouts[model] = token_layout(model.package, model.function.name)
    return _layouts[model]
