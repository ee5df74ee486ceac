"""Running a bundle of parts in the order in which ANEMLL's clients call them."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import numpy as np

from coreml_run.engine.features import check_inputs
from coreml_run.engine.runner import Runner
from coreml_run.mlpackage import metadata
from coreml_run.mlpackage.graph import Array
from coreml_run.mlpackage.package import Package, SplitPackage
from coreml_run.mlpackage.parts import HIDDEN, IDS, INFER, MASK, OUTPUT, POSITIONS, PREFILL, START
from manifest_common.errors import InputError

if TYPE_CHECKING:
    from coreml_run.engine.executor import Auditor

_SLAB_VALUES = 2**23


@dataclass
class SplitState:
    """The chunks' one state, and the tokens in it: a prefill starts at a multiple of the batch."""

    cache: Any
    ids: list[int] = field(default_factory=list)


class SplitModel:
    """A call's tokens go through `prefill` in padded batches, then its last one through `infer`.

    A call may start at any position that the state has reached. On the PyTorch backend, `audit`
    sees every op of every part, as in `Model.run`.
    """

    def __init__(
        self, package: SplitPackage, open_part: Callable[[Package, str | None], Runner]
    ) -> None:
        self.package: Package = package
        self.function = package.function()
        self.audit: Auditor | None = None
        self._meta = package.meta
        embeddings, *chunks, head = package.parts
        self._embeddings, self._head = open_part(embeddings, None), open_part(head, None)
        self._chunks = {name: [open_part(c, name) for c in chunks] for name in (PREFILL, INFER)}
        self._width = self.function.types["logits"].shape[-1] or 1
        # Another converter's last chunk may leave the final norm out of its prefill.
        self._prefill_scores = all(metadata.PART in part.metadata for part in package.parts)

    def make_state(self) -> SplitState:
        return SplitState(self._chunks[PREFILL][0].make_state())

    def predict(self, data: Mapping[str, Any], state: Any = None) -> dict[str, Any]:
        slabs = self.predict_slabs(data, state, "logits", slice(None))
        return {"logits": np.concatenate(list(slabs))[None]}

    def predict_slabs(
        self, data: Mapping[str, Any], state: Any, output: str, positions: slice
    ) -> Iterator[Array]:
        """The layers run at once, and the head for each slab of positions that is asked for."""
        if not isinstance(state, SplitState):
            raise InputError(f"{self.package.name} is stateful: pass state=model.make_state()")
        arrays = check_inputs(self.function, data)
        ids, places = (arrays[name][0].astype(int).tolist() for name in (IDS, POSITIONS))
        start, stop = places[0], places[0] + len(ids)
        limit = self._meta.context_length
        if not 0 <= start <= len(state.ids) or places != list(range(start, min(stop, limit))):
            raise InputError(
                f"{POSITIONS} must count up by one, from at most {len(state.ids)} to below {limit}"
            )
        state.ids[start:] = ids
        if len(ids) > 1 and self._prefill_scores:
            rows = [self._prefill(state, start)[:-1], self._infer(state, stop - 1)]
        else:
            rows = [self._infer(state, position) for position in range(start, stop)]
        hidden = np.concatenate(rows)[positions]
        if len(hidden) == 0:
            return iter(())
        slabs = math.ceil(len(hidden) * self._width / _SLAB_VALUES)
        return map(self._logits, np.array_split(hidden, slabs))

    def _prefill(self, state: SplitState, start: int) -> Array:
        size = self._meta.batch_size
        batches = []
        for first in range(start - start % size, len(state.ids), size):
            ids = state.ids[first : first + size]
            padded = ids + [0] * (size - len(ids))
            batches.append(self._layers(PREFILL, padded, first, state)[: len(ids)])
        return np.concatenate(batches)[start % size :]

    def _infer(self, state: SplitState, position: int) -> Array:
        return self._layers(INFER, [state.ids[position]], position, state)

    def _layers(self, function: str, ids: list[int], start: int, state: SplitState) -> Array:
        positions = np.arange(start, start + len(ids), dtype=np.int32)
        future = np.arange(self._meta.context_length) > positions[:, None]
        mask = np.where(future, -np.inf, 0).astype(np.float16)[None, None]
        inputs = {POSITIONS: positions, MASK: mask, START: positions[:1]}
        hidden = self._call(self._embeddings, {IDS: np.array([ids], np.int32)})[HIDDEN]
        for chunk in self._chunks[function]:
            hidden = self._call(chunk, {HIDDEN: hidden, **inputs}, state.cache)[OUTPUT]
        return np.asarray(hidden[0])

    def _logits(self, rows: Array) -> Array:
        if self._prefill_scores and len(rows) > 1 and hasattr(self._head, "predict_with"):
            # Our head treats positions alike, so the simulation swaps its one row for them all,
            # and reads the weights once.
            def all_rows(op: object, name: str, value: Any) -> Any:
                return value.new_tensor(rows[None])

            inputs = {HIDDEN: rows[None, :1]}
            results = [self._call(self._head, inputs, observe=all_rows, watch=[HIDDEN])]
        else:
            results = [self._call(self._head, {HIDDEN: row[None, None]}) for row in rows]
        joined = [np.hstack([result[name][0] for name in self._meta.logits]) for result in results]
        return np.concatenate(joined)[:, : self._width]

    def _call(
        self, part: Runner, inputs: Mapping[str, Any], state: Any = None, **hooks: Any
    ) -> Mapping[str, Any]:
        if simulate := getattr(part, "predict_with", None):
            return dict(simulate(inputs, state, audit=self.audit, **hooks))
        return part.predict(inputs, state)
