"""`quantize`: a float16 package or bundle becomes a checked W8A8 one."""

from __future__ import annotations

import tempfile
from collections.abc import Iterable, Sequence
from contextlib import ExitStack
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ckpt_run.asking.flags import takes
from ckpt_run.resources import Needs
from ckpt_run.step import Step
from coreml_run.mlpackage.layout import is_bundle_folder, is_package_folder
from coreml_run.mlpackage.metadata import INTERFACE
from coreml_w8a8.commands.options import Quantize
from coreml_w8a8.commands.own_rows import plan_own_rows
from coreml_w8a8.commands.totals import expect_package_total
from coreml_w8a8.policy import Policy
from coreml_w8a8.writing.artifacts import copy_bundle, require_suffix
from manifest_common import Check, CheckFailed, Manifest, Output, Row, UsageError, read_rows
from manifest_common.artifacts.inputs import is_stdin, resolve_path
from manifest_common.artifacts.rows import Rows
from manifest_common.disk.files import StrPath
from manifest_common.disk.hashing import folder_bytes
from manifest_common.disk.stamps import Unchanged
from manifest_common.manifest import find_manifest, manifest_path
from manifest_common.terminal import console

if TYPE_CHECKING:
    from coreml_run.mlpackage.package import Package
    from coreml_w8a8.measuring.calibration import Part
    from coreml_w8a8.planning.run_plan import QuantizationPlan


def preview(
    package: StrPath, policy: Policy | None = None, *, function: str | None = None
) -> dict[str, Any]:
    """What `quantize` would do, from the graph alone. Reads no data and writes no output."""
    path = resolve_path(package)
    from coreml_run import open_package

    with ExitStack() as stack:
        return _plan(open_package(path), policy or Policy(), function, stack).describe()


@takes(Quantize)
def quantize(asked: Quantize) -> Manifest:
    """Quantize `package`, save it at `output`, and compare the saved result with its source
    and with the original model. A language model's checkpoint adds its own rows to `calib`.

    Raises `ToolError` for bad input, and `CheckFailed` if the result misses a limit of `policy`.
    """
    output, policy, device = asked.destination, asked.policy, asked.device
    asked.require_effect()
    path = resolve_path(asked.package)
    calib, evaluation = _locate(asked.calib, "calibration"), _locate(asked.evaluation, "evaluation")

    from coreml_run import open_package

    guard = Unchanged([path])
    original = open_package(path)
    bundle = original.bundle
    require_suffix(output, bundle is not None)
    reads = [item.path if isinstance(item, Rows) else item for item in (calib, evaluation)]
    kind, replaceable = ("bundle", is_bundle_folder) if bundle else ("mlpackage", is_package_folder)
    step = Step(asked, path, reads=reads, kind=kind, folder=replaceable)
    page = _report_output(asked, step, [path, *reads])
    with ExitStack() as stack:
        stack.enter_context(step)
        if page:
            stack.enter_context(page)
        plan = _plan(original, policy, asked.function, stack)
        Needs(plan.least_bytes).require(step.path)
        if asked.verify and plan.source.layout:
            step.find_original()
        own = plan_own_rows(asked, step, plan.source)
        if own and calib is None:  # they stand for --calib, so a part of them is held out
            calib, own = own.write(device, step.path), None
        calibration, held_out = _divide(plan, calib, evaluation, asked.verify)
        used = [part.data.source for part in (calibration, held_out) if part is not None]
        step.other_inputs += {id(item): item for item in used}.values()
        if own:
            own.announce(step)
        if asked.verify:
            step.data = _token_rows(evaluation, held_out)
            if fitted := _token_rows(calib, calibration):
                step.calibration.append(fitted)
            expect_package_total(step, plan.source, device)
        if not (calibration or held_out or step.total):
            asked.refuse("device", because="has no effect, since nothing is run; leave it out")
        if own and calibration:
            calibration = _with_rows(plan, calibration, own.write_for(step, device), held_out)

        target = step.staging / bundle.package_path.name if bundle else step.staging
        step.results, step.checks = _build(plan, original, target, calibration, held_out, device)
        step.results["total"] = {"skipped": "--no-verify was given"}
        step.measure_total(partial(_outputs, target, asked))
        if bundle:
            activations = policy.activations if step.results["int8_inputs"] else None
            copy_bundle(bundle, step.staging, activations, step.draft())
            if any(bundle.path.glob("*.mlmodelc")):
                console.note("the compiled float16 model is left out; compile the new bundle")
        size = step.results["size"]["bytes"] = folder_bytes(step.staging)
        if policy.max_bytes is not None:
            step.checks.append(Check.at_most("bytes", size, policy.max_bytes))

        guard.require()
        step.libraries |= {"coreml-run", "coremltools", "numpy", "torch"}
        options = asdict(policy) | {"max_kl": policy.kl_limit, "min_cosine": policy.cosine_limit}
        options |= {"function": asked.function, "device": device, "verify": asked.verify}
        try:
            manifest = step.finish(options)
        except CheckFailed as failure:
            _publish_report(page, failure.manifest)  # A miss is when the report is wanted most.
            raise
        _publish_report(page, manifest)
        return manifest


def _outputs(package: Path, asked: Quantize, rows: Sequence[Row]) -> Iterable[Any]:
    from coreml_run import load, package_outputs

    model = load(package, asked.function, device=asked.device, stream=True, every_token=True)
    return package_outputs(model)(rows)


def _locate(spec: StrPath | None, role: str) -> Rows | Path | None:
    """A pipe is drained now, before the frameworks load; a file waits for the model."""
    if spec is None:
        return None
    if is_stdin(spec) or not ((path := resolve_path(spec)).is_file() or path.is_dir()):
        return read_rows(spec, role)
    return path


def _token_rows(given: Rows | Path | None, part: Part | None) -> Rows | None:
    """What was given, if `part` shows that it holds token rows."""
    if given is None or part is None or next(iter(part)).row is None:
        return None
    return given if isinstance(given, Rows) else read_rows(given, part.data.source.role)


def _report_output(asked: Quantize, out: Output, protected: list[Path | None]) -> Output | None:
    if (report := asked.report) is None:
        return None
    manifests = [find_manifest(path) for path in protected if path]
    page = Output(report, "report", force=asked.force, inputs=[*protected, *manifests])
    if page.path.is_relative_to(out.path) or page.path == manifest_path(out.path):
        raise UsageError(f"--report {report} is inside the output; put it beside it")
    return page


def _publish_report(page: Output | None, manifest: Manifest | None) -> None:
    if page and manifest:
        from coreml_w8a8.report.page import render_report

        page.staging.write_bytes(render_report(manifest).encode())
        page.publish("coreml-w8a8", inputs=[manifest.as_input()])


def _plan(
    original: Package, policy: Policy, function: str | None, stack: ExitStack
) -> QuantizationPlan:
    from coreml_w8a8.planning.run_plan import make_plan
    from coreml_w8a8.planning.source import open_source
    from coreml_w8a8.writing.upgrading import upgrade

    source = open_source(original, function)
    # Compressed weights came with iOS 16, and `quantize` with iOS 17.
    needed = 16 if policy.recipe == "weights-only" else 17
    if (opset := source.flow.function.opset) < needed:
        scratch = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="coreml-w8a8-")))
        source = open_source(upgrade(original, needed, scratch), function)
        console.note(f"{original.name} targets iOS {opset}; the result needs iOS {needed}")
    plan = make_plan(source, policy)
    is_encoder = original.metadata.get(INTERFACE) == "encoder"
    if is_encoder and any(op.type == "linear" for site in plan.sites for op in site.layers):
        console.note(
            f"8-bit activations are for the Neural Engine, and {original.name} has the GPU's "
            "layout; convert it with --target neural-engine"
        )
    if plan.others:
        names = ", ".join(flow.function.name for flow, _ in plan.others)
        console.note(
            f"only the function {source.flow.function.name!r} is calibrated and checked; "
            f"the others ({names}) get int8 weights alone"
        )
    return plan


def _divide(
    plan: QuantizationPlan, calib: Rows | Path | None, evaluation: Rows | Path | None, verify: bool
) -> tuple[Part | None, Part | None]:
    """The samples to calibrate on and those to judge on."""
    from coreml_w8a8.measuring.calibration import open_data, split

    if plan.policy.recipe == "weights-only":
        given = evaluation or calib  # Nothing is fitted, so any data is fair to judge on.
        if given is None or not verify:
            if verify:
                console.note("with no --eval or --calib, fidelity to the source is not measured")
            return None, None
        return None, open_data(given, plan.source, "evaluation").whole()
    assert calib is not None
    data = open_data(calib, plan.source, "calibration")
    if not verify:
        return data.whole(), None
    other = None if evaluation is None else open_data(evaluation, plan.source, "evaluation")
    return split(data, other, plan.policy.seed)


def _with_rows(plan: QuantizationPlan, calibration: Part, own: Rows, held_out: Part | None) -> Part:
    from coreml_w8a8.measuring.calibration import extended, open_data

    return extended(calibration, open_data(own, plan.source, "calibration"), held_out)


def _build(
    plan: QuantizationPlan,
    original: Package,
    path: Path,
    calibration: Part | None,
    held_out: Part | None,
    device: str,
) -> tuple[dict[str, Any], list[Check]]:
    from coreml_run import int8_share
    from coreml_w8a8.commands.checking import check_lengths
    from coreml_w8a8.commands.stages import Builder
    from coreml_w8a8.measuring.targets import find_outputs, require_limits_apply
    from coreml_w8a8.report.results import describe_search, paired_share

    measured = held_out is not None or plan.policy.recipe == "smooth"
    targets = find_outputs(plan.source, plan.policy.metric) if measured else []
    if measured:
        limits = plan.policy.max_kl, plan.policy.min_cosine
        require_limits_apply(targets, *limits, ", or change the measure with --metric")
    builder = Builder(plan, targets, path, calibration, device)
    tuned = builder.build()
    fidelity = None if held_out is None else builder.judge(original, held_out)
    lengths, more = (
        check_lengths(plan, targets, original, path, held_out, device) if held_out else ({}, [])
    )
    assert original.path is not None
    results = {
        "int8_share": int8_share(path, plan.source.flow.function.name),
        "paired_share": paired_share(path, plan.source.flow.function.name),
        "size": {
            "max_bytes": plan.policy.max_bytes,
            "package_bytes": folder_bytes(path),
            "source_package_bytes": folder_bytes(original.path),
        },
        "unchecked_functions": [flow.function.name for flow, _ in plan.others],
        "minimum_os": f"iOS{plan.source.flow.function.opset}",
        **({"fidelity": fidelity.results() | lengths} if fidelity else {}),
        **describe_search(plan, tuned),
        "calibration": None if calibration is None else calibration.describe(),
        "evaluation": None if held_out is None else held_out.describe(),
    }
    return results, fidelity.checks() + more if fidelity else []
