"""Two streams of outputs, compared in memory that does not grow with them."""

import hashlib
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import asdict, astuple, dataclass, replace
from typing import Any, Literal

import numpy as np

from ckpt_run.limits import call_checks, entity_checks
from ckpt_run.measuring.kept_calls import Calls
from ckpt_run.measuring.scoring import scored, targets
from ckpt_run.measuring.task_metrics import TaskMetric, drop_checks
from ckpt_run.metrics import Array, CosineMetrics, LogitMetrics, ScoreMetrics
from manifest_common import Check, Row, ToolError, UsageError

# The first three give logits for each token; then logits or a vector for a row; then token vectors.
Task = Literal["causal", "classify-tokens", "answer", "classify", "embed", "hidden"]
# A model's outputs for unpadded rows: [positions, width] arrays of any length, in the rows' order.
# A language model gives only the positions that are `scored`.
Candidate = Callable[[Sequence[Row]], Iterable[Array]]
# Shown each slab: its row's number, its first position, and both sides' values.
Observer = Callable[[int, int, Array, Array], None]

SLAB_POSITIONS = 256
_COUNTS = ("calls", "entities", "task_metric")
_RUNS = 8  # that a lone row is split into, for its standard error


@dataclass(frozen=True)
class Entities:
    """Of those that the original `made`, the model `kept` some with their span and type, and it
    `added` others. One whose span or type changed is both lost and added."""

    made: int
    kept: int
    added: int

    def checks(self) -> list[Check]:
        return entity_checks(self.made, max(self.made - self.kept, self.added))


@dataclass(frozen=True)
class Fidelity:
    """A causal LM gets no `cosine`. An encoder does, and `kl` and `top1` if it has a head.

    `stderr` is the standard error of `kl`, or else of `cosine`. Over several `kinds` of text, the
    figures are those of the `worst`, and `rows` and `tokens` count all that judge: those that are
    not merely `reported`. `calls` are those of the kind that has any, and the kinds `left_out`
    could not be measured. Labelled rows give a `task_metric`.

    After a vocabulary cut, `kl` is the larger of `kl_over_kept` and `cross_entropy_rise`. A
    tagger's is then a mean over words, and its `entities` are those of all kinds that judge.
    """

    rows: int
    tokens: int
    kl: float | None = None
    top1: float | None = None
    perplexity: float | None = None
    reference_perplexity: float | None = None
    bits_per_byte: float | None = None
    reference_bits_per_byte: float | None = None
    kl_over_kept: float | None = None
    cross_entropy_rise: float | None = None
    probability_lost: float | None = None
    calls: Calls | None = None
    entities: Entities | None = None
    cosine: float | None = None
    stderr: float | None = None
    worst: str | None = None
    kinds: Mapping[str, "Fidelity"] | None = None
    reported: list[str] | None = None
    left_out: list[str] | None = None
    task_metric: TaskMetric | None = None

    def to_dict(self) -> dict[str, Any]:
        figures = {name: value for name, value in vars(self).items() if value is not None}
        if self.kinds:
            figures["kinds"] = {kind: each.to_dict() for kind, each in self.kinds.items()}
        return figures | {name: asdict(figures[name]) for name in _COUNTS if name in figures}

    def table_rows(self) -> list[tuple[str, object]]:
        rows: list[tuple[str, object]] = []
        if self.calls:
            rows.append(("tool calls kept", f"{self.calls.kept} of {self.calls.made}"))
        if self.entities:
            rows.append(("entities kept", f"{self.entities.kept} of {self.entities.made}"))
        if self.worst:
            rows.append(("worst", self.worst))
        apart = (*_COUNTS, "worst", "kinds")
        rows += [(name, value) for name, value in self.to_dict().items() if name not in apart]
        for kind, each in (self.kinds or {}).items():
            rows.append((f"on {kind}", each.cosine if each.kl is None else each.kl))
        return rows + (self.task_metric.table_rows() if self.task_metric else [])

    @property
    def loss(self) -> float:
        return self.kl if self.kl is not None else 1 - (self.cosine or 0)

    def checks(
        self, max_kl: float | None, min_cosine: float | None = None, max_drop: float | None = None
    ) -> list[Check]:
        require_limits_apply(self.kl is not None, self.cosine is not None, max_kl, min_cosine)
        if max_drop is not None and self.task_metric is None:
            raise UsageError("--max-drop needs a task metric, which labelled rows give")
        checks = limit_checks([vars(self)], {"kl": max_kl, "cosine": min_cosine})
        if max_kl is not None:
            checks += self.count_checks()
        return [*checks, *drop_checks(self.task_metric, max_drop)]

    def count_checks(self) -> list[Check]:
        """These go with any limit on the KL."""
        calls = call_checks(self.calls.made, self.calls.kept) if self.calls else []
        return calls + (self.entities.checks() if self.entities else [])


def limit_checks(
    outputs: Sequence[Mapping[str, Any]], limits: Mapping[str, float | None]
) -> list[Check]:
    """For each limit that is set, the worst of the outputs that have its figure."""
    checks = []
    for name, limit in limits.items():
        values = [figures[name] for figures in outputs if figures.get(name) is not None]
        if limit is None or not values:
            continue
        if name == "cosine":
            checks.append(Check.at_least(name, min(values), limit))
        else:
            checks.append(Check.at_most(name, max(values), limit))
    return checks


def worst_of(
    kinds: Mapping[str, Fidelity], reported: Sequence[str] = (), left_out: Sequence[str] = ()
) -> Fidelity:
    judges = {kind: each for kind, each in kinds.items() if kind not in reported}
    worst = max(judges, key=lambda kind: judges[kind].loss)
    counted = [astuple(each.entities) for each in judges.values() if each.entities]
    return replace(
        kinds[worst],
        rows=sum(each.rows for each in judges.values()),
        tokens=sum(each.tokens for each in judges.values()),
        calls=next((each.calls for each in judges.values() if each.calls), None),
        entities=Entities(*map(sum, zip(*counted, strict=True))) if counted else None,
        worst=worst,
        kinds=kinds,
        reported=list(reported) or None,
        left_out=list(left_out) or None,
    )


def rows_digest(rows: Iterable[Row]) -> str:
    digest = hashlib.sha256()
    for row in map(Row.unpadded, rows):
        digest.update(repr((row.input_ids, row.token_type_ids, *row.answers)).encode())
    return digest.hexdigest()


def require_limits_apply(kl: bool, cosine: bool, max_kl: object, min_cosine: object) -> None:
    """Refuse a limit on a figure that this model does not give."""
    if max_kl is not None and not kl:
        raise UsageError("--max-kl needs a model that gives logits; use --min-cosine")
    if min_cosine is not None and not cosine:
        raise UsageError("--min-cosine is for encoders; use --max-kl")


class Stream:
    """Arrays of any lengths, read on as one."""

    def __init__(self, arrays: Iterable[Array]) -> None:
        self._arrays, self._rest = iter(arrays), np.empty((0, 0))

    def take(self, count: int) -> Array:
        pieces: list[Array] = []
        while count:
            if not len(self._rest):
                # Let go of the last array before the next is made. A view would keep all of it.
                pieces, self._rest = [piece.copy() for piece in pieces], np.empty((0, 0))
                if (following := next(self._arrays, None)) is None:
                    raise ToolError("a model gave fewer outputs than the rows call for")
                self._rest = following
                del following
            pieces.append(self._rest[:count])
            self._rest, count = self._rest[count:], count - len(pieces[-1])
        return pieces[0] if len(pieces) == 1 else np.concatenate(pieces)

    def require_spent(self) -> None:
        """Outputs for padding would have been matched with the next row's."""
        if len(self._rest) or any(map(len, self._arrays)):
            raise ToolError("a model gave more outputs than the rows call for; leave out padding")


def gives_scores(config: Mapping[str, Any], task: Task) -> bool:
    """As transformers trains it: a lone label with no problem type is a regression."""
    kind = config.get("problem_type")
    labels = len(config.get("id2label") or ()) or config.get("num_labels")
    return task == "classify" and (kind == "regression" or (kind is None and labels == 1))


def positions(row: Row, task: Task) -> int:
    if task == "causal":
        return int(scored(row).sum())
    return 1 if task in ("classify", "embed") else sum(row.attention_mask)


def compare_outputs(
    rows: Sequence[Row],
    task: Task,
    reference: Iterable[Array],
    candidate: Iterable[Array],
    independent: bool = False,
    observe: Observer | None = None,
) -> Fidelity:
    """KL is the mean over the positions that count, and perplexity over those of them that a token
    follows. An extracted answer's start and end are each a choice among the row's tokens.
    """
    theirs, ours = Stream(reference), Stream(candidate)
    logits, vectors = LogitMetrics(independent=independent), CosineMetrics()
    each_row, tokens = [], 0
    for number, row in enumerate(map(Row.unpadded, rows)):
        count, values = positions(row, task), []
        if count == 0:  # a chat that was cut before its answer
            continue
        following = targets(row) if task == "causal" else None
        step = count if task == "answer" else SLAB_POSITIONS // 4
        for start in range(0, count, step):
            size = min(step, count - start)
            a, b = theirs.take(size), ours.take(size)
            if task == "answer":
                a, b = a.T, b.T
            wanted = None if following is None else following[start : start + size]
            vector = task in ("embed", "hidden")
            values.append(vectors.add(a, b) if vector else logits.add(a, b, targets=wanted))
            if (vector or np.isinf(values[-1]).any()) and not (a < np.inf).all():
                raise ToolError("the reference computes NaN or infinity; its weights are damaged")
            if observe:
                observe(number, start, a, b)
            del a, b  # or their slabs would last while the next ones are made
        each_row.append(np.concatenate(values))
        tokens += count if task == "causal" else len(row.input_ids)
    ours.require_spent()
    figures = logits.as_dict() if logits.count else {"cosine": vectors.mean}
    # Five significant digits: the rest changes with the order of summation.
    rounded: dict[str, Any] = {name: float(f"{value:.5g}") for name, value in figures.items()}
    if vectors.count:
        rounded["cosine"] = round(vectors.mean, 7)
    return Fidelity(len(rows), tokens, **rounded, stderr=_standard_error(each_row))


def compare_scores(
    rows: Sequence[Row], reference: Iterable[Array], candidate: Iterable[Array]
) -> Fidelity:
    """A regression head has no KL. Its `cosine` is that of `ScoreMetrics`, each score in units of
    its own spread, which counts as a quarter of its size on text that it scores all alike."""
    a, b = (Stream(side).take(len(rows)).astype(np.float64) for side in (reference, candidate))
    if not np.isfinite(a).all():
        raise ToolError("the reference computes NaN or infinity; its weights are damaged")
    spread = np.maximum(a.std(0), np.sqrt(np.square(a).mean(0)) / 4)
    spread[spread == 0] = 1
    scores = ScoreMetrics(1.0)
    errors = scores.add(a / spread, b / spread).mean(1, keepdims=True)
    tokens = sum(sum(row.attention_mask) for row in rows)
    stderr = _standard_error(list(errors / 2))
    return Fidelity(len(rows), tokens, cosine=round(scores.mean, 7), stderr=stderr)


def _standard_error(groups: list[Array]) -> float | None:
    """Of the mean over positions. Those of one row go together, so rows are the samples."""
    if len(groups) == 1:
        groups = np.array_split(groups[0], min(_RUNS, len(groups[0])))
    sums, counts = np.array([(group.sum(), len(group)) for group in groups]).T
    if len(groups) < 2 or not np.isfinite(sums).all():
        return None
    misses = sums - counts * sums.sum() / counts.sum()
    error = math.sqrt(misses @ misses * len(sums) / (len(sums) - 1)) / counts.sum()
    return float(f"{error:.2g}")
