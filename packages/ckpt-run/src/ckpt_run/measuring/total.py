"""The total: how far a model is from the one that the user started with."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from ckpt_run.limits import TotalLimits
from ckpt_run.measuring import lineage
from ckpt_run.measuring.fidelity import Candidate, Fidelity, rows_digest
from ckpt_run.measuring.judging import judge
from ckpt_run.measuring.texts import HELD_OUT, Kinds, overall
from ckpt_run.measuring.vocabulary import VocabularyCut
from manifest_common import Check, Checkpoint
from manifest_common.manifest import Input

if TYPE_CHECKING:
    from ckpt_run.measuring.reference import Reference


class Total:
    """`reference` runs the `original`. After a `cut`, the rows of `kinds` have the cut's ids."""

    def __init__(
        self,
        original: Input,
        reference: Reference,
        cut: VocabularyCut | None,
        kinds: Kinds,
        limits: TotalLimits,
    ) -> None:
        limits.require_kind(reference.gives_kl)
        reference.sha256 = original.sha256
        self.reference = reference.through(cut) if cut else reference
        self.original, self.kinds, self._limits = original, kinds, limits

    def measure(
        self, candidate: Candidate | Checkpoint, known: Mapping[str, Fidelity] | None = None
    ) -> Fidelity:
        """`known` has the figures of kinds that have already been run against `reference`."""
        if isinstance(candidate, Checkpoint):
            candidate = self.reference.counterpart(candidate).outputs
        earlier, outputs = known or {}, candidate

        def on(kind: str) -> Fidelity:
            return earlier.get(kind) or judge(self.reference, kind, self.kinds[kind], outputs)

        return overall(self.kinds, on)

    def figures(self, found: Fidelity) -> dict[str, Any]:
        """A manifest's `results.total`. It gets published, so it names no file of rows."""
        names = []
        if "data" in self.kinds:
            names.append("the given rows")
        if self.kinds.keys() - {"data"}:
            names.append("held-out rows" if HELD_OUT in self.kinds else "built-in text")
        return {
            "against": lineage.location(self.original),
            "data": " and ".join(names),
            **found.to_dict(),
            "rows": rows_digest(row for rows in self.kinds.values() for row in rows),
        }

    def checks(self, found: Fidelity) -> list[Check]:
        checks = self._limits.checks(found.kl, found.cosine)
        return checks and checks + found.count_checks()
