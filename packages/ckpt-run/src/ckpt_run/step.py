"""What every command that writes a model runs inside: claim, describe, measure, publish."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, fields
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ckpt_run.asking.flags import Writing
from ckpt_run.asking.recording import recorded_command
from ckpt_run.background import in_background
from ckpt_run.limits import call_checks
from ckpt_run.withholding import publishable
from manifest_common import Check, Checkpoint, Manifest, Output, ToolError, open_checkpoint
from manifest_common.artifacts.inputs import describe
from manifest_common.artifacts.rows import Rows
from manifest_common.disk.hashing import Digest
from manifest_common.errors import require_extra
from manifest_common.manifest import Input, Word
from manifest_common.model.layout import CONFIG, is_checkpoint_folder
from manifest_common.model.source import ModelSource
from manifest_common.terminal import console

if TYPE_CHECKING:  # a cut by position imports no numpy
    from ckpt_run.measuring.fidelity import Candidate, Fidelity, Task
    from ckpt_run.measuring.reference import Reference
    from ckpt_run.measuring.total import Total
    from ckpt_run.measuring.vocabulary import VocabularyCut
    from ckpt_run.model.pooling import Pooling


@dataclass(frozen=True)
class Draft:
    """The parts of a manifest that are known before its artifact is hashed, for a card."""

    inputs: Sequence[Input]
    command: Sequence[Word]
    results: Mapping[str, Any]


class Step(Output):
    """Enter it before the slow work, write at `staging`, add `results` and `checks`, and `finish`.

    `model` is a checkpoint, one that is still to be opened, or the path of a package.
    `calibration` and `data` are the rows that the step fits to and is judged on. `reads` are other
    files that must not be replaced.
    """

    def __init__(
        self,
        asked: Writing,
        model: Checkpoint | ModelSource | Path,
        *,
        calibration: Iterable[Rows | None] = (),
        data: Rows | None = None,
        reads: Iterable[Path | None] = (),
        role: str = "model",
        kind: str = "checkpoint",
        folder: Callable[[Path], bool] = is_checkpoint_folder,
    ) -> None:
        fitted = [rows for rows in calibration if rows]
        given = [*fitted, data] if data else fitted
        protected = [*_files(model), *(rows.path for rows in given), *reads]
        if asked.original is not None:
            protected.append(Path(asked.original))
        super().__init__(
            asked.destination, kind, force=asked.force, inputs=protected, folder=folder
        )
        self._asked, self._model, self._role = asked, model, role
        self._described: Future[Input] | None = None
        self._original: Checkpoint | None = None
        self._skipped: str | None = None
        self.calibration: list[Rows | Input] = list(fitted)
        self.data = data
        self.other_inputs = [rows.source for rows in given]
        self.results: dict[str, Any] = {}
        self.checks: list[Check] = []
        self.libraries: set[str] = set()
        self.total: Total | None = None

    def companion(self, path: Path, kind: str) -> Output:
        """A second file to write, such as a zip, which replaces no input either."""
        return Output(path, kind, force=self._force, inputs=self._inputs)

    def read_checkpoint(self, opened: Checkpoint | None = None) -> Checkpoint:
        """The model with its weights downloaded, unless the step has `opened` it so by itself.

        Hashing it starts in the background.
        """
        model = opened or self._model
        assert isinstance(model, Checkpoint)
        if self._described is None:
            if not all(file.exists() for file in model.files):
                model = open_checkpoint(model.source)
            self._model = model
            self._described = in_background(lambda: self._pointed(model.describe(self._role)))
            if self._asked.original is not None:  # a wrong one is refused before any work
                self._described.result()
        return model

    @property
    def source(self) -> Input:
        """The model with its lineage."""
        if not isinstance(self._model, Path):
            self.read_checkpoint()
        elif self._described is None:
            path = self._model
            self._described = in_background(lambda: self._pointed(describe(self._role, path)))
        assert self._described
        return self._described.result()

    def hash_of(self, checkpoint: Checkpoint) -> str | None:
        """Where the step knows it: of its own model, or of the original."""
        if isinstance(self._model, Checkpoint) and checkpoint.source == self._model.source:
            return self.source.sha256
        is_original = self._original and checkpoint.source == self._original.source
        return self.source.origin().sha256 if is_original else None

    def _pointed(self, source: Input) -> Input:
        if self._asked.original is None:
            return source
        from ckpt_run.measuring.lineage import with_original_at

        return with_original_at(source, self._asked.original)

    def find_original(self) -> Checkpoint | None:
        """`expect_total` begins with this. Call it first if slow work must come before that."""
        from ckpt_run.measuring import lineage

        if self._original is None and self._skipped is None:
            source, asked = self.source, self._asked
            opened = self._model if isinstance(self._model, Checkpoint) else None
            try:
                require_extra(
                    asked.command[0], asked.extra, "measuring it", "torch", "transformers"
                )
                self._original = lineage.open_original(source, opened)
            except ToolError as error:
                self._without_total(error)
        return self._original

    def _without_total(self, error: ToolError) -> None:
        """Or else a model that fails its total would pass once a file is moved."""
        from ckpt_run.measuring.lineage import Gone

        if isinstance(error, Gone) and not self._asked.limits.lifted:
            raise ToolError(
                f"the total cannot be measured: {error}. To go on without it, lift its limit: "
                "--max-total-kl none, or --min-total-cosine none for an embedder"
            ) from error
        self.skip_total(str(error))

    def expect_total(
        self,
        device: object = "cpu",
        *,
        task: Task | None = None,
        pooling: Pooling | None = None,
        length: int | None = None,
        reference: Reference | None = None,
        cut: VocabularyCut | None = None,
    ) -> None:
        """Find the original and the rows to judge on, before the slow work.

        `length` is the most tokens that the output takes. `reference` is the step's own, of its
        source. `cut` is the cut of the vocabulary that this step makes.
        """
        from ckpt_run.measuring import lineage, texts
        from ckpt_run.measuring.total import Total
        from ckpt_run.measuring.vocabulary import cut_step, find_cut

        if (original := self.find_original()) is None:
            return
        source, data, asked = self.source, self.data, self._asked
        opened = self._model if isinstance(self._model, Checkpoint) else None
        kinds: texts.Kinds = {}
        try:
            from ckpt_run.measuring.reference import Reference

            if reference is None or original is not opened:
                reference = Reference(original, device, task, pooling)
            if cut is None and cut_step(source):
                cut = find_cut(original, source)
            if opened and not cut:
                lineage.require_same_tokens(original, opened)
            if data is None or lineage.resembles_calibration(data, source, self.calibration):
                kinds = texts.standing_rows(
                    reference, cut, length, optional=data is not None, lineage=source
                )
        except ToolError as error:
            self._without_total(error)
            return
        if cut:
            for rows in (*self.calibration, data):
                if isinstance(rows, Rows):
                    cut.require_own(rows)
        if data is not None:
            kinds["data"] = texts.given_rows(data, reference, cut, length)
        self.total = Total(source.origin(), reference, cut, kinds, asked.limits)
        self.libraries |= {"torch", "transformers"}

    def skip_total(self, reason: str) -> None:
        if self._asked.limits.named:
            raise ToolError(f"the total has a limit, and cannot be measured: {reason}")
        origin = self.source.origin()
        if origin.path:  # a manifest holds no absolute path
            reason = reason.replace(f"{origin.path.parent}/", "")
        self.total, self._skipped = None, reason

    def measure_total(
        self,
        candidate: Candidate | Checkpoint,
        own: float | None = None,
        known: Mapping[str, Fidelity] | None = None,
    ) -> Fidelity | None:
        """Add the total and its check. `own` is the step's loss against its own input.

        `known` has the figures of kinds that the step has already run against the original.
        """
        if self.total is None and self._skipped is None:
            return None
        from ckpt_run.measuring import lineage

        if self.total is None:
            self._add_unknown_total()
            return None
        found = self.total.measure(candidate, known)
        figures, checks = self.total.figures(found), self.total.checks(found)
        if not all(check.passed for check in checks):
            name = " ".join(self._asked.command)
            figures["lost_most"] = lineage.lost_most(self.source, name, figures, own)
        self.results["total"] = figures
        self.checks += checks
        return found

    def carry_total(self) -> None:
        """Add the source's total, under this step's limits, for an output that computes alike."""
        from ckpt_run.measuring.fidelity import Entities
        from ckpt_run.measuring.lineage import Gone, is_core_ml

        made = self.source.manifest
        total = (made and made.results.get("total")) or {}
        if not total.keys() & {"kl", "cosine"}:
            # A step that looked for its total recorded `against`, even if it found none.
            first = self.source.origin().path
            if made and "against" not in total and not (first and is_core_ml(first)):
                self._without_total(
                    Gone("the source was not checked; make it again with its check")
                )
            else:
                self.skip_total("the source has none to carry over")
            self._add_unknown_total()
            return
        limits = self._asked.limits
        limits.require_kind("kl" in total)
        kl = math.nan if total.get("kl", 0) is None else total.get("kl")  # null is not finite
        checks = limits.checks(kl, total.get("cosine"))
        if checks and (calls := total.get("calls")):
            checks += call_checks(calls.get("made") or 0, calls.get("kept") or 0)
        if checks and (entities := total.get("entities")):
            counts = (entities.get(field.name) or 0 for field in fields(Entities))
            checks += Entities(*counts).checks()
        self.results["total"] = total
        self.checks += checks

    def _add_unknown_total(self) -> None:
        from ckpt_run.measuring import lineage

        console.warn(f"the total is unknown: {self._skipped}")
        against = lineage.location(self.source.origin())
        self.results["total"] = {"against": against, "skipped": self._skipped}

    @property
    def passed(self) -> bool:
        return all(check.passed for check in self.checks)

    def draft(self) -> Draft:
        inputs = [self.source, *self.other_inputs]
        command = recorded_command(self._asked, inputs)
        if self.kind != "checkpoint":
            inputs = [publishable(item, self.path.parent) for item in inputs]
        return Draft(inputs, command, self.results)

    def finish(
        self, options: Mapping[str, Any], digests: Mapping[str, Digest] | None = None
    ) -> Manifest:
        """Publish. `options` are the settings that shaped the output, with defaults settled."""
        draft = self.draft()
        if isinstance(self._model, Checkpoint):
            self._model.require_unchanged()
        return self.publish(
            self._asked.command[0],
            inputs=draft.inputs,
            command=draft.command,
            options=options,
            libraries=self.libraries,
            results=self.results,
            checks=self.checks,
            digests=digests,
        )


def _files(model: Checkpoint | ModelSource | Path) -> Sequence[Path | None]:
    if isinstance(model, ModelSource):
        return [model.file, model.folder / CONFIG]
    return model.files if isinstance(model, Checkpoint) else [model]
