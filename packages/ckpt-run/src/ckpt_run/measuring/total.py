"""The total: how far a step's output is from the model that the user started with."""

from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from ckpt_run.limits import TotalLimits
from ckpt_run.measuring import lineage
from ckpt_run.measuring.fidelity import Candidate, Fidelity, Task, rows_digest, worst_of
from ckpt_run.measuring.texts import HELD_OUT, built_in_rows, only_reported, rows_after_cut
from ckpt_run.measuring.vocabulary import VocabularyCut, cut_step, find_cut
from ckpt_run.model import facts
from ckpt_run.model.fingerprint import tokenizer_fingerprint
from ckpt_run.model.pooling import Pooling
from ckpt_run.tokenizer.loading import ModelTokenizer, NoTokenizer, row_cutter
from manifest_common import Check, Checkpoint, Row, ToolError
from manifest_common.artifacts.rows import Rows
from manifest_common.errors import require_extra
from manifest_common.manifest import Input

if TYPE_CHECKING:
    from ckpt_run.measuring.reference import Reference


class Total:
    """Made before a step's slow work, from `source`, the step's model with its lineage.

    It is measured on `data`, and on the built-in text unless `data` is unlike all rows that
    calibrated this step (`calibration`) or an earlier one. `length` is the most tokens that the
    output takes. `checkpoint` and `reference` are the source's, where the step has them already.
    With `as_given` the source itself is the original, and what cannot be measured is an error.

    After a cut of the vocabulary, which is found in the lineage unless `cut` gives it, its held-out
    rows judge in place of the built-in text. `kinds` and `reference` then take the cut's ids.
    """

    def __init__(
        self,
        source: Input,
        limits: TotalLimits,
        *,
        data: Rows | None = None,
        calibration: Iterable[Rows | Input] = (),
        checkpoint: Checkpoint | None = None,
        reference: "Reference | None" = None,
        task: Task | None = None,
        pooling: Pooling | None = None,
        length: int | None = None,
        device: object = "cpu",
        extra: tuple[str, str] = ("ckpt-run", "run"),
        as_given: bool = False,
        cut: VocabularyCut | None = None,
    ) -> None:
        self._source, self._limits, self._as_given = source, limits, as_given
        self._origin = source if as_given else source.origin()
        self.task, self._data = task, data
        self.is_source = self._origin is source  # then a step's own loss is its total
        self.skipped: str | None = None
        self.kinds: dict[str, Sequence[Row]] = {}
        self._cut, calibration = cut, list(calibration)
        try:
            opened = reference.checkpoint if reference else checkpoint
            original = opened if as_given and opened else lineage.open_original(source, opened)
            require_extra(*extra, "measuring it", "torch", "transformers")
            from ckpt_run.measuring.reference import Reference

            if reference is None or original is not opened:
                reference = Reference(original, device, task, pooling)
            reference.sha256 = self._origin.sha256
            if not (cut or as_given) and cut_step(source):
                self._cut = cut = find_cut(original, source)
            self.reference = reference.through(cut) if cut else reference
            self.task = reference.task
            if opened and not cut:
                _require_same_tokens(original, opened)
            if data is None or lineage.resembles_calibration(data, source, calibration):
                self.kinds |= self._standing_rows(length)
        except ToolError as error:
            self.skip(str(error))
            return
        if cut:
            for rows in calibration:
                if isinstance(rows, Rows):
                    cut.require_own(rows)
            if data is not None and not as_given:  # a step's own check reads them as they are
                cut.require_own(data)
        if data is not None:
            causal = self.task == "causal"
            fitted = cut.rows(data, length) if cut else _fitted(data, original, length, causal)
            self.kinds["data"] = fitted
        limits.require_kind(self.reference.gives_kl)

    def _standing_rows(self, length: int | None) -> Mapping[str, Sequence[Row]]:
        original, causal = self.reference.checkpoint, self.task == "causal"
        if self._cut:
            try:
                return rows_after_cut(original, self._cut, causal, length, self._as_given)
            except ToolError:
                if self._data is None:
                    raise
                return {}
        try:
            return built_in_rows(original, causal, length)
        except NoTokenizer:
            raise ToolError(
                f"{self.reference.checkpoint.source.name} has no tokenizer for the built-in text; "
                "give --data rows that are unlike the calibration rows"
            ) from None

    def skip(self, reason: str) -> None:
        if self._as_given:
            raise ToolError(reason)
        if self._limits.named:
            raise ToolError(f"the total has a limit, and cannot be measured: {reason}")
        self.skipped = reason

    @staticmethod
    def unmeasured(reason: str) -> dict[str, Any]:
        return {"skipped": reason}

    def measure(
        self,
        candidate: Candidate | Checkpoint,
        step: str,
        own: float | None = None,
        known: Mapping[str, Fidelity] | None = None,
    ) -> tuple[dict[str, Any], list[Check]]:
        """`results.total` and its check. `own` is the step's loss against its own input.

        `known` has the figures of kinds that the step has already run against `reference`.
        """
        origin = vars(self._origin)
        where = ("hub_id", "revision") if self._origin.hub_id else ("path",)
        against = {key: origin[key] for key in (*where, "sha256")}
        if self.skipped:
            return {"against": against, "skipped": self.skipped}, []
        found = self.found = self._measure(candidate, known)
        standing = "held-out rows" if HELD_OUT in self.kinds else "built-in text"
        names = [standing] * any(kind != "data" for kind in self.kinds)
        if self._data is not None:
            names.insert(0, self._data.path.name if self._data.path else "piped rows")
        total = {"against": against, "data": " and ".join(names), **found.to_dict()}
        total["rows"] = rows_digest(row for rows in self.kinds.values() for row in rows)
        checks = self._limits.checks(found.kl, found.cosine)
        if not self._as_given and not all(check.passed for check in checks):
            total["lost_most"] = lineage.lost_most(self._source, step, total, own)
        return total, checks

    def _measure(
        self, candidate: Candidate | Checkpoint, known: Mapping[str, Fidelity] | None = None
    ) -> Fidelity:
        if isinstance(candidate, Checkpoint):
            candidate = self.reference.counterpart(candidate).outputs
        return worst_of(
            {
                k: (known or {}).get(k) or self.reference.measure(rows, candidate)
                for k, rows in self.kinds.items()
            },
            only_reported(self.kinds),
        )


def _require_same_tokens(original: Checkpoint, source: Checkpoint) -> None:
    """An edited tokenizer may add tokens, but the ids of the original's must mean the same."""
    found = {tokenizer_fingerprint(side.source.folder) for side in (original, source)}
    if original is not source and len(found - {None}) > 1:
        theirs, ours = (ModelTokenizer(c.source).backend.get_vocab() for c in (original, source))
        if any(ours.get(token, index) != index for token, index in theirs.items()):
            raise ToolError(f"{source.source.name} numbers its tokens otherwise than the original")


def _fitted(rows: Rows, original: Checkpoint, length: int | None, causal: bool) -> Sequence[Row]:
    """Both sides get the same tokens: as many of each row as both take."""
    config = original.require_config()
    rows.require_model(facts.vocabulary(config))
    limit = min(filter(None, (length, facts.positions(config))), default=None)
    if limit is None or all(sum(row.attention_mask) <= limit for row in rows):
        return rows
    cut = row_cutter(original.source, causal)
    return [cut(row, limit) for row in rows]
