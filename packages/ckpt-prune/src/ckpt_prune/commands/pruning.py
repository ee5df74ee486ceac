"""`prune`: decide, write, validate, measure, publish."""

from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

from ckpt_prune.commands.validation import find_problems, validate
from ckpt_prune.copying.passes import Reader
from ckpt_prune.copying.writer import write_checkpoint
from ckpt_prune.cuts.candidates import Drop
from ckpt_prune.cuts.cut_plan import Plan, make_plan, require_prunable
from ckpt_prune.cuts.selection import Search, select
from ckpt_prune.options import Prune, Selection
from ckpt_prune.scoring.calibration import (
    Split,
    judged_task,
    plan_own_rows,
    split,
    usable_rows,
)
from ckpt_prune.structure.anatomy import Anatomy
from ckpt_run.asking.flags import takes
from ckpt_run.model.opening import open_headers
from ckpt_run.resources import Needs
from ckpt_run.sampling.own_rows import OwnRows
from ckpt_run.step import Step
from manifest_common.artifacts.rows import Rows, read_rows
from manifest_common.disk.files import StrPath
from manifest_common.errors import ToolError, UsageError
from manifest_common.manifest import Check, Manifest
from manifest_common.model.checkpoint import Checkpoint, open_checkpoint
from manifest_common.terminal import console

if TYPE_CHECKING:
    from ckpt_prune.scoring.search import Outcome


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
    own: OwnRows | None
    split: Split | None
    data: Rows | None
    asked: Prune

    def with_rows(self, written: Rows) -> "_Job":
        """With the model's own rows. Some are held out only if the user gave none."""
        rows = usable_rows(self.anatomy, written)
        parts = self.split.fitting_also(rows) if self.split else split(rows, written.name)
        return replace(self, split=parts)

    def needs(self) -> Needs:
        output, asked = Needs(self.draft.nbytes), self.asked
        if not asked.has_rows:
            return output
        from ckpt_prune.scoring.needs import scoring_needs

        rows = [*self.split.fit, *self.split.held_out] if self.split else []
        return output + scoring_needs(
            self.anatomy, rows, self.own, self.data, asked.repair, asked.device
        )

    def decide(self) -> tuple[Plan, "Outcome | None"]:
        if self.split is None:
            return self.draft, None
        from ckpt_prune.scoring.search import find_cut

        asked = self.asked
        found = find_cut(
            self.anatomy, self.wanted, self.split, asked.repair, asked.device, asked.dtype
        )
        return make_plan(self.anatomy, found.dropped, asked.keep_vision, asked.shard_bytes), found


def open_prunable(model: StrPath, revision: str | None) -> Anatomy:
    """Open a checkpoint by its headers, refusing one that is unsupported or already broken."""
    anatomy = Anatomy(open_headers(model, revision))
    require_prunable(anatomy)
    if problems := find_problems(anatomy):
        raise ToolError(f"{anatomy.checkpoint.source.name} is not valid: {problems[0]}")
    return anatomy


def plan(model: StrPath, selection: Selection, **flags: Any) -> Plan:
    """What `prune` would write, given its keywords. The model is run only if scores must choose."""
    job = _prepare(Prune(model, None, selection, **flags))
    chosen, needs = job.draft, job.needs()
    if isinstance(job.wanted, Search):
        needs.require(None, _LESS_MEMORY)
        if job.own:
            job = job.with_rows(job.own.write(job.asked.device))
        chosen, _ = job.decide()
    return replace(chosen, needs=needs)


@takes(Prune)
def prune(asked: Prune) -> Manifest:
    """Write `model` with fewer layers to the folder `output`, and return its manifest."""
    job, selection = _prepare(asked), asked.selection
    with Step(asked, job.anatomy.checkpoint, calibration=[job.rows], data=job.data) as step:
        job.needs().require(step.path, _LESS_MEMORY)
        checkpoint = step.read_checkpoint()
        if job.own:
            job.own.announce(step)
        if asked.measures_total:
            step.expect_total(asked.device)
        if job.own:
            job = job.with_rows(job.own.write_for(step, asked.device))
        chosen, outcome = job.decide()
        replaced = outcome.replaced if outcome else {}
        digests = write_checkpoint(chosen, Reader(checkpoint), step.staging, replaced)

        report = validate(
            step.staging, min_params=selection.min_params, max_params=selection.max_params
        )
        for problem in report.problems:
            console.warn(problem)
        step.checks += [Check.at_most("validation_problems", len(report.problems), 0)]
        step.checks += report.checks
        step.results |= chosen.to_json() | {"quality_measured": outcome is not None}
        if outcome and job.split:
            written = step.staging if asked.verify and not report.problems else None
            step.results |= _measured(outcome, job.split, checkpoint, written, asked.device)
            step.libraries |= {"torch", "transformers"}
            if asked.max_kl is not None:
                step.checks.append(
                    Check.at_most("kl", step.results["fidelity"]["kl"], asked.max_kl)
                )
        if not asked.verify:
            step.results["total"] = {"skipped": "--no-verify was given"}
        elif not report.problems:
            step.measure_total(open_checkpoint(step.staging))
        manifest = step.finish(_settings(asked, chosen), digests)
    _advise(chosen, outcome, step.total is not None)
    return manifest


def _settings(asked: Prune, chosen: Plan) -> dict[str, Any]:
    options = {name: value for name, value in vars(asked.selection).items() if value is not None}
    options |= {"keep_vision": asked.keep_vision, "max_shard_size": asked.shard_bytes}
    if "drop_layers" in options:
        options["drop_layers"] = chosen.dropped
    if asked.has_rows:
        options |= {name: getattr(asked, name) for name in ("repair", "verify", "device", "dtype")}
    return options


def _require_applicable(asked: Prune, anatomy: Anatomy) -> None:
    name = anatomy.checkpoint.source.name
    if asked.max_kl is not None and not _gives_kl(anatomy):
        raise UsageError(
            f"--max-kl is for models that predict a token or a class, and {name} does not"
        )
    if asked.keep_vision and not anatomy.is_multimodal:
        raise UsageError(f"--keep-vision is for multimodal models, and {name} is not one")


def _gives_kl(anatomy: Anatomy) -> bool:
    from ckpt_run.measuring.fidelity import gives_scores  # a cut by position imports no numpy

    task = judged_task(anatomy)
    return task != "hidden" and not gives_scores(anatomy.config, task)


def _prepare(asked: Prune) -> _Job:
    calib, keep_vision = asked.calib, asked.keep_vision
    data = None if asked.data is None else read_rows(asked.data, "evaluation")
    rows = None if calib is None else read_rows(calib)
    anatomy = open_prunable(asked.model, asked.revision)
    anatomy.checkpoint.source.refuse_pickles()
    _require_applicable(asked, anatomy)
    wanted = select(anatomy, asked.selection, asked.has_rows, keep_vision)
    example = wanted.example if isinstance(wanted, Search) else wanted
    draft = make_plan(anatomy, example, keep_vision, asked.shard_bytes)
    parts = None if rows is None else split(usable_rows(anatomy, rows), rows.name)
    own, fits = None, asked.repair or isinstance(wanted, Search)
    if asked.has_rows and (fits or rows is None):
        own = plan_own_rows(anatomy, asked.samples, rows is not None)
    elif asked.samples:
        raise UsageError("--samples has no effect, since nothing is chosen or repaired")
    return _Job(anatomy, wanted, draft, rows, own, parts, data, asked)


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
