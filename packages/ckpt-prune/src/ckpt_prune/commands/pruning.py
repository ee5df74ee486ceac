"""`prune`: decide, write, validate, measure, publish."""

from dataclasses import asdict, dataclass, replace
from typing import TYPE_CHECKING, Any, Unpack

from ckpt_prune.commands.options import Flags, Options
from ckpt_prune.commands.validation import find_problems, validate
from ckpt_prune.copying.passes import Reader
from ckpt_prune.copying.writer import write_checkpoint
from ckpt_prune.cuts.candidates import Drop
from ckpt_prune.cuts.cut_plan import Plan, make_plan, require_prunable
from ckpt_prune.cuts.selection import Search, Selection, select
from ckpt_prune.scoring.calibration import Split, own_rows, require_author, split, usable_rows
from ckpt_prune.structure.anatomy import Anatomy
from ckpt_run.model.opening import open_headers
from ckpt_run.resources import Needs
from manifest_common.artifacts.inputs import one_stdin
from manifest_common.artifacts.output import Output
from manifest_common.artifacts.rows import Rows, read_rows
from manifest_common.disk.background import in_background
from manifest_common.disk.files import StrPath
from manifest_common.errors import ToolError
from manifest_common.manifest import Check, Input, Manifest
from manifest_common.model.checkpoint import Checkpoint, open_checkpoint
from manifest_common.model.layout import is_checkpoint_folder
from manifest_common.terminal import console

if TYPE_CHECKING:
    from ckpt_prune.scoring.search import Outcome
    from ckpt_run.measuring.total import Total


_LESS_MEMORY = "use shorter rows or --no-repair, or cut by position"
_REPAIR_NOTES = {
    "discarded": "the repair did not improve the held-out rows, so it was left out",
    "impossible": "the cut was not repaired: no projection before it can take the fit",
}


@dataclass(frozen=True)
class _Job:
    """A request that has passed every check that needs no weights."""

    anatomy: Anatomy
    wanted: Drop | Search
    draft: Plan  # the plan itself, unless a search is still to choose the layers
    rows: Rows | None
    split: Split | None
    data: Rows | None
    asked: Options

    def with_rows(self) -> "_Job":
        """With the model's own rows, if it needs some and was given none. This is slow."""
        if self.rows is not None or not self.asked.has_rows:
            return self
        rows = own_rows(self.anatomy, self.asked.device)
        return replace(self, rows=rows, split=split(usable_rows(self.anatomy, rows), rows.name))

    def needs(self) -> Needs:
        output, asked = Needs(self.draft.nbytes), self.asked
        if not asked.has_rows:
            return output
        from ckpt_prune.scoring.needs import scoring_needs

        rows = [*self.split.fit, *self.split.held_out] if self.split else None
        return output + scoring_needs(self.anatomy, rows, self.data, asked.repair, asked.device)

    def decide(self) -> tuple[Plan, "Outcome | None"]:
        if self.split is None:
            return self.draft, None
        from ckpt_prune.scoring.search import find_cut

        asked = self.asked
        found = find_cut(
            self.anatomy, self.wanted, self.split, asked.repair, asked.device, asked.dtype
        )
        return make_plan(self.anatomy, found.dropped, asked.keep_vision, asked.shard_bytes), found

    def total(self, source: Input, checkpoint: Checkpoint) -> "Total":
        from ckpt_run.measuring.total import Total

        return Total(
            source,
            self.asked.limits,
            data=self.data,
            calibration=[self.rows] if self.rows else [],
            checkpoint=checkpoint,
            device=self.asked.device,
            extra=("ckpt-prune", "score"),
        )


def open_prunable(model: StrPath, revision: str | None) -> Anatomy:
    """Open a checkpoint by its headers, refusing one that is unsupported or already broken."""
    anatomy = Anatomy(open_headers(model, revision))
    require_prunable(anatomy)
    if problems := find_problems(anatomy):
        raise ToolError(f"{anatomy.checkpoint.source.name} is not valid: {problems[0]}")
    return anatomy


def plan(model: StrPath, selection: Selection, **flags: Unpack[Flags]) -> Plan:
    """Return what `prune` would write. The model is run only if scores must choose the layers."""
    job = _prepare(model, Options(selection, **flags))
    chosen, needs = job.draft, job.needs()
    if isinstance(job.wanted, Search):
        needs.require(None, _LESS_MEMORY)
        chosen, _ = job.with_rows().decide()
    return replace(chosen, needs=needs)


def prune(
    model: StrPath,
    output: StrPath,
    selection: Selection,
    *,
    force: bool = False,
    **flags: Unpack[Flags],
) -> Manifest:
    """Write `model` with fewer layers to the folder `output`, and return its manifest."""
    job = _prepare(model, asked := Options(selection, **flags))
    checkpoint = job.anatomy.checkpoint
    inputs = [*checkpoint.files, *(rows.path for rows in (job.rows, job.data) if rows)]
    with Output(
        output, "checkpoint", force=force, inputs=inputs, folder=is_checkpoint_folder
    ) as out:
        job.needs().require(out.path, _LESS_MEMORY)
        if checkpoint.source.hub_id:
            checkpoint = open_checkpoint(checkpoint.source)
        job = job.with_rows()
        reader = Reader(checkpoint)
        described = in_background(checkpoint.describe)
        total = job.total(described.result(), checkpoint) if asked.measures_total else None
        chosen, outcome = job.decide()
        replaced = outcome.replaced if outcome else {}
        digests = write_checkpoint(chosen, reader, out.staging, replaced)

        report = validate(
            out.staging, min_params=selection.min_params, max_params=selection.max_params
        )
        for problem in report.problems:
            console.warn(problem)
        checks = [Check.at_most("validation_problems", len(report.problems), 0), *report.checks]
        options = {k: v for k, v in asdict(selection).items() if v is not None}
        options |= {"keep_vision": asked.keep_vision, "max_shard_size": asked.shard_bytes}
        if selection.drop_layers is not None:
            options["drop_layers"] = chosen.dropped
        results: dict[str, Any] = chosen.to_json() | {"quality_measured": outcome is not None}
        if outcome and job.split:
            written = out.staging if asked.verify and not report.problems else None
            results |= _measured(outcome, job.split, checkpoint, written, asked.device)
            options |= {
                name: getattr(asked, name) for name in ("repair", "verify", "device", "dtype")
            }
            if asked.max_kl is not None:
                checks.append(Check.at_most("kl", results["fidelity"]["kl"], asked.max_kl))
        if total and not report.problems:
            results["total"], more = total.measure(open_checkpoint(out.staging), "ckpt-prune")
            checks += more
        elif outcome and not asked.verify:
            results["total"] = {"skipped": "--no-verify was given"}
        source, measured = described.result(), total is not None and not total.skipped
        checkpoint.require_unchanged()
        manifest = out.publish(
            "ckpt-prune",
            inputs=[source, *(rows.source for rows in (job.rows, job.data) if rows)],
            options=options,
            libraries=["torch", "transformers"] if outcome or measured else [],
            results=results,
            checks=checks,
            digests=digests,
        )
    _advise(chosen, outcome, measured)
    return manifest


def _prepare(model: StrPath, asked: Options) -> _Job:
    calib, keep_vision = asked.calib, asked.keep_vision
    one_stdin(model, calib, asked.data)
    data = None if asked.data is None else read_rows(asked.data, "evaluation")
    rows = None if calib is None else read_rows(calib)
    anatomy = open_prunable(model, asked.revision)
    anatomy.checkpoint.source.refuse_pickles()
    asked.require_apply(anatomy)
    if rows is None and asked.has_rows:
        require_author(anatomy, "--drop")
    wanted = select(anatomy, asked.selection, asked.has_rows, keep_vision)
    example = wanted.example if isinstance(wanted, Search) else wanted
    draft = make_plan(anatomy, example, keep_vision, asked.shard_bytes)
    parts = None if rows is None else split(usable_rows(anatomy, rows), rows.name)
    return _Job(anatomy, wanted, draft, rows, parts, data, asked)


def _measured(
    outcome: "Outcome", rows: Split, source: Checkpoint, written: StrPath | None, device: str
) -> dict[str, Any]:
    from ckpt_prune.scoring.search import figures
    from ckpt_run import Reference

    found = outcome.quality
    if written is not None:
        ours = Reference(open_checkpoint(written), device, outcome.task)
        found = Reference(source, device, outcome.task).measure(rows.held_out, ours.outputs)
    fidelity = figures(outcome.quality) | figures(found, "reference_perplexity")
    return {"fidelity": fidelity, "scoring": outcome.report}


def _advise(chosen: Plan, outcome: "Outcome | None", measured: bool) -> None:
    if not chosen.dropped:
        console.note("every layer was kept")
    elif outcome is None and not measured:
        advice = "layers were cut by position, so quality was not measured (--calib measures it)"
        if chosen.dropped[-1] > chosen.kept[-1]:
            advice += "; a model that loses its last layers needs fine-tuning afterwards"
        console.warn(advice)
    elif note := outcome and _REPAIR_NOTES.get(outcome.report["repair"]):
        console.note(note)
    if "auto_map" in chosen.config:
        console.note("config.json has an auto_map; the code files that it names are not copied")
