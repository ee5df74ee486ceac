"""Run the saved package the way an app would, and compare it with transformers."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from itertools import pairwise
from typing import Any

import numpy as np

import coreml_run
from ckpt_run.measuring.fidelity import Stream, compare_outputs
from ckpt_run.measuring.judging import judge
from ckpt_run.measuring.reference import Reference
from ckpt_run.metrics import Array, LogitMetrics
from ckpt_run.step import Step
from coreml_export_llm.program.export_plan import ExportPlan
from coreml_export_llm.program.interfaces import OUTPUT
from coreml_export_llm.source.samples import spread
from coreml_run.mlpackage import limits
from manifest_common import Check, Row
from manifest_common.terminal import console

_STEPS = 8
_DECODED_ROWS = 2  # a single token costs a whole pass over the weights
# A fault in a few decoding steps hides in the mean of a long prefill, so each phase has a limit
# of its own. It is wider because a mean over so few tokens is noisy.
_PHASE_ALLOWANCE = 4
_SECOND_PROMPT = 70  # into a second batch, which is mostly padding


def verify_package(
    step: Step, model: Any, plan: ExportPlan, rows: list[Row], reference: Reference, max_kl: float
) -> None:
    """Check a loaded package on ``rows`` against its source, and measure the total."""
    products = _ProductPeak()
    if plan.signature.interface == "anemll":
        model.audit = products.audit
    total, known = step.total, {}
    data = total.kinds.get("data", ()) if total else ()
    places = spread(len(data), len(rows))
    same = [data[at].unpadded().input_ids for at in places] == [row.input_ids for row in rows]
    if total and same and not any(row.answers for row in data):
        # The total runs these very rows, so the package's own check looks on.
        theirs = None if total.reference is reference else Stream(reference.outputs(rows))
        own = _OwnCheck(model, plan, dict(zip(places, rows, strict=True)), theirs)
        known["data"] = judge(total.reference, "data", data, own.run, observe=own.add)
    else:
        own = _OwnCheck(model, plan, dict(enumerate(rows)), None)
        compare_outputs(rows, "causal", reference.outputs(rows), own.run(rows), observe=own.add)
    fidelity = own.results()
    checks = [Check.at_most("kl", fidelity["kl"], max_kl)] + [
        Check.at_most(f"kl_{name}", phase["kl"], _PHASE_ALLOWANCE * max_kl)
        for name, phase in fidelity["phases"].items()
    ]
    del own  # and with it the last slab of logits
    step.results["fidelity"] = fidelity
    if plan.signature.interface == "anemll":
        broken = coreml_run.inspect_package(model.package, target="neural-engine").violations or ()
        checks.append(Check.at_most("rule_violations", len(broken), 0))
    if products.op:  # Apple's runtime shows no values inside a graph
        peak = float(f"{products.peak:.4g}")
        checks.append(Check.at_most("product_peak", peak, limits.MAX_PRODUCT))
        if not checks[-1].passed:
            console.note(
                f"{products.op} reaches {peak:g}. If it is a layer's output projection, --calib "
                "with such text rescales it."
            )
    step.checks += checks
    step.measure_total(coreml_run.package_outputs(model), fidelity["kl"], known)


class _ProductPeak:
    """The largest result of any product, before its rounding to float16."""

    op, peak = "", 0.0

    def audit(self, step: Any, arguments: object, exact: Any, rounded: object) -> None:
        if step.op.type in limits.PRODUCTS and (peak := exact.abs().max().item()) > self.peak:
            self.op, self.peak = step.op.name, peak


def _every_token(session: coreml_run.Session, ids: list[int]) -> Iterator[Array]:
    """One call's logits. If the runtime scores only its last token, the others first go alone."""
    if OUTPUT not in session.layout.pooled_outputs:
        yield from session.slabs(ids)
        return
    start = session.position
    session.mark()
    for token in ids[:-1]:
        yield from session.slabs([token])
    session.rewind(start)
    yield session.feed(ids)[-1:]


class _OwnCheck:
    """Checks ``rows``, which are keyed by their place among those that are run.

    ``theirs`` has the source's logits for them, unless those are what ``add`` is given.
    """

    def __init__(
        self, model: Any, plan: ExportPlan, rows: Mapping[int, Row], theirs: Stream | None
    ) -> None:
        self._model, self._plan, self._theirs = model, plan, theirs
        self._switch = plan.arch.rope_switch(plan.signature.context)
        self._ids = {place: row.input_ids for place, row in rows.items()}
        self._longest = sorted(rows, key=lambda place: -len(self._ids[place]))[:_DECODED_ROWS]
        self._relayed = plan.signature.interface == "anemll"
        self._overall, self._again = LogitMetrics(), LogitMetrics()
        self._sums: dict[str, Counter[str]] = defaultdict(Counter)

    def _calls(self, place: int, length: int) -> Iterator[tuple[str, slice]]:
        """A prefill. The longest rows go on with a second chunk, then single tokens."""
        if not self._plan.signature.states:
            yield "right_padding", slice(0, length)
            return
        prefill = steps_from = length
        if place in self._longest:
            steps_from = length - min(_STEPS, length // 3)
            prefill = self._first_call((steps_from + 1) // 2, length)
            steps_from = max(steps_from, prefill)
        for start, stop in pairwise(sorted({0, prefill, *range(steps_from, length + 1)})):
            phase = "prefill" if start == 0 else "second_chunk" if start < steps_from else "steps"
            yield phase, slice(start, stop)

    def _phases(self, place: int, length: int) -> Iterator[tuple[str, slice]]:
        """ANEMLL's clients send the last token of a prefill again, and score it only then."""
        for phase, span in self._calls(place, length):
            if self._relayed and span.stop - span.start > 1:
                yield phase, slice(span.start, span.stop - 1)
                yield "repeated_token", slice(span.stop - 1, span.stop)
            else:
                yield phase, span

    def _first_call(self, wanted: int, length: int) -> int:
        """The reference turns a long row with LongRoPE's long frequencies, so every call must."""
        return max(wanted, self._switch + 1) if self._switch and length > self._switch else wanted

    def run(self, rows: Sequence[Row]) -> Iterator[Array]:
        session = coreml_run.Session(self._model)
        for place, row in console.track(enumerate(rows), "Running the package", len(rows)):
            ids = row.unpadded().input_ids
            session.reset()
            for _, span in self._calls(place, len(ids)):
                yield from _every_token(session, ids[span])

    def add(self, place: int, start: int, reference: Array, logits: Array) -> None:
        """Take the logits of one row's positions from ``start`` on."""
        if (ids := self._ids.get(place)) is None:
            return
        if self._theirs:
            reference = self._theirs.take(len(logits))
        kl = self._overall.add(reference, logits, targets=ids[start + 1 : start + len(logits) + 1])
        agreed = (reference.argmax(-1) == logits.argmax(-1)) & np.isfinite(kl)
        for phase, span in self._phases(place, len(ids)):
            part = slice(max(span.start - start, 0), max(span.stop - start, 0))
            self._sums[phase].update(
                {"kl": kl[part].sum(), "top1": agreed[part].sum(), "tokens": len(kl[part])}
            )
        if place == self._longest[0] and (self._relayed or not self._plan.signature.states):
            self._add_again(ids, start, reference)

    def _add_again(self, ids: list[int], start: int, reference: Array) -> None:
        """The start of a row once more: as a second prompt, or else padded on the left."""
        if self._relayed:
            length = min(len(ids) * 3 // 4, _SECOND_PROMPT)
        else:
            length = self._first_call(
                min(len(ids), self._plan.signature.context * 3 // 4), len(ids)
            )
        if start == 0:
            run = self._second_prompt if self._relayed else self._left_padded
            self._repeated = Stream(run(ids[:length]))
        if start < length:
            reference = reference[: length - start]
            self._again.add(reference, self._repeated.take(len(reference)))

    def _second_prompt(self, ids: list[int]) -> Iterator[Array]:
        """On a state that another, longer text has used."""
        session = coreml_run.Session(self._model)
        session.slabs((ids[::-1] * 2)[: session.context])
        session.rewind(0)
        for part in (ids[:-2], ids[-2:-1], ids[-1:]):
            yield from session.slabs(part) if part else ()

    def _left_padded(self, ids: list[int]) -> Iterator[Array]:
        context = self._plan.signature.context
        real = slice(context - len(ids), context)
        tokens = np.full((1, context), self._plan.special.pad or 0, np.int32)
        mask = np.zeros((1, context), np.int32)
        tokens[0, real], mask[0, real] = ids, 1
        inputs = {"input_ids": tokens, "attention_mask": mask}
        split = getattr(self._model, "predict_slabs", None)  # Apple's runtime has none
        slabs = split(inputs, None, OUTPUT, real) if split else None
        yield from slabs or [self._model.predict(inputs)[OUTPUT][0, real]]

    def results(self) -> dict[str, Any]:
        phases = {
            name: {key: float(sums[key] / sums["tokens"]) for key in ("kl", "top1")}
            | {"tokens": sums["tokens"]}
            for name, sums in self._sums.items()
        }
        if (again := self._again).count:  # its tokens are already in the overall figures
            name = "second_prompt" if self._relayed else "left_padding"
            phases[name] = {"kl": again.kl, "top1": again.top1, "tokens": again.count}
        return {**self._overall.as_dict(), "phases": phases}
