"""The `coreml-run` command line."""

import json
import sys
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from itertools import cycle
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

import typer

from ckpt_run.asking.command_line import bar, passing_on, require_passed, subcommand
from ckpt_run.asking.common import (
    OUTPUT,
    Force,
    Json,
    Revision,
)
from ckpt_run.asking.flags import Flag
from ckpt_run.limits import Limit
from coreml_run.options import Compare, Function, Package, Predict
from manifest_common.artifacts import inputs
from manifest_common.errors import UsageError, require_extra
from manifest_common.terminal import command, console

if TYPE_CHECKING:
    from coreml_run.commands.comparison import Comparison
    from coreml_run.commands.total import CheckpointComparison

app = typer.Typer(
    **command.app_settings(
        "Run, compare and inspect a Core ML program on any OS.",
        "coreml-run predict bundle --data texts.txt",
    )
)


@subcommand(
    app,
    "coreml-run predict bundle --text 'I lost my card'",
    "coreml-run predict bundle --data queries.csv --text-column query -o answers.jsonl",
    "coreml-run predict bundle --text 'Who wrote it?' --text-pair 'Ada wrote it in 1843.'",
    "coreml-run predict resnet.mlpackage --data photos/ --top-k 5",
)
def predict(
    asked: Predict,
    text_pair: Annotated[
        Sequence[str],
        Flag(
            "The second text of a pair, such as a question's context: one for each --text, or "
            "several for a single --text.",
            "TEXT",
        ),
    ] = (),
    output: Annotated[
        str | None, Flag("Write .npz or .jsonl, with a manifest. Default: stdout.", "FILE", OUTPUT)
    ] = None,
    force: Force = False,
    as_json: Json = False,
) -> None:
    """Run a package on texts or other data, one JSON line for each."""
    texts = _paired(asked.texts, text_pair)
    if force and output is None:
        raise UsageError("--force needs --output")
    asked = replace(asked, package=inputs.resolve_path(str(asked.package)), texts=texts)
    from coreml_run.commands import prediction, reports

    predictions = prediction.predict(**vars(asked))
    if output is not None:
        manifest = predictions.save(output, force=force)
        console.print_manifest(manifest, {"samples": len(predictions)}, as_json)
        return
    readable = sys.stdout.isatty() and not as_json
    for result in predictions:
        line = reports.format_prediction(result) if readable else json.dumps(result.to_json())
        print(line, flush=True)


def _paired(texts: Sequence[Any], seconds: Sequence[str]) -> Sequence[Any]:
    if not seconds:
        return texts
    if len(texts) not in (1, len(seconds)):
        raise UsageError("give one --text, or as many as there are of --text-pair")
    return list(zip(cycle(texts), seconds))


@subcommand(
    app,
    "coreml-run compare HuggingFaceTB/SmolLM2-135M-Instruct bundle --max-kl 0.1",
    "coreml-run compare fp16.mlpackage w8a8.mlpackage --data rows.jsonl --min-cosine 0.99",
    "coreml-run compare MODEL bundle --data labelled.jsonl --max-drop 0.5",
    "coreml-run compare MODEL bundle --data beir/scifact --samples 100 --max-drop 1",
    "coreml-run compare bundle --data rows.jsonl",
)
def compare(
    asked: Compare,
    max_total_kl: Annotated[
        str | None, Flag("Against a checkpoint, the same as --max-kl.", "X")
    ] = None,
    min_total_cosine: Annotated[
        str | None, Flag("Against a checkpoint, the same as --min-cosine.", "X")
    ] = None,
    revision: Revision = None,
    as_json: Json = False,
) -> None:
    """Measure a package against a checkpoint, or against another package op by op."""
    reference, data = str(asked.reference), None if asked.data is None else str(asked.data)
    first = inputs.upstream_output() if inputs.is_stdin(reference) else reference
    second = None if asked.candidate is None else inputs.resolve_path(str(asked.candidate))
    from ckpt_run.measuring.task_files import open_task_file
    from coreml_run.commands import reports
    from coreml_run.engine import backends
    from coreml_run.feeding.samples import read_samples
    from coreml_run.mlpackage import layout, package

    # Bad options, packages and data are refused before PyTorch loads.
    backends.check_backend(asked.backend, asked.device, asked.compute_units)
    report: Comparison | CheckpointComparison
    if second and layout.is_checkpoint(Path(first)):
        asked.refuse("tolerance", "max_error", "resize", because="is for two packages")
        from coreml_run.commands import total

        shared = (
            "function",
            "samples",
            "max_drop",
            "query_prompt",
            "passage_prompt",
            "backend",
            "device",
            "compute_units",
        )
        report = total.compare_with_checkpoint(
            first,
            second,
            data=data,
            revision=revision,
            max_kl=_either("--max-kl and --max-total-kl", asked.max_kl, max_total_kl),
            min_cosine=_either(
                "--min-cosine and --min-total-cosine", asked.min_cosine, min_total_cosine
            ),
            **{name: getattr(asked, name) for name in shared},
        )
        readable = partial(reports.format_checkpoint_comparison, report)
    else:
        for_checkpoints = {
            "--revision": revision,
            "--max-total-kl": max_total_kl,
            "--min-total-cosine": min_total_cosine,
        }
        for flag, value in for_checkpoints.items():
            if value is not None:
                raise UsageError(f"{flag} needs a checkpoint and a package: compare MODEL PKG")
        if data is None:
            raise UsageError("give --data, or a checkpoint and then a package: compare MODEL PKG")
        theirs = package.open_package(inputs.resolve_path(first))
        ours = package.open_package(second) if second else None
        samples = open_task_file(data) or read_samples(
            data, theirs, asked.function, resize=asked.resize
        )
        from coreml_run.commands import comparison

        opened = replace(asked, reference=theirs, candidate=ours, data=samples)
        report = comparison.compare(**vars(opened))
        readable = partial(reports.format_comparison, report)
    console.print_report(report, readable, as_json)
    require_passed(report.checks)


def _either(names: str, own: float | None, total: str | None) -> Limit:
    if own is not None and total is not None:
        raise UsageError(f"{names} are one limit; give one of them")
    return total if own is None else own


@subcommand(
    app,
    "coreml-run inspect model.mlpackage",
    "coreml-run inspect bundle --target neural-engine",
    "coreml-run inspect bundle --json | jq .weight_bytes",
)
def inspect(
    package: Package,
    function: Function = None,
    target: Annotated[
        Literal["neural-engine"] | None,
        Flag("Also list each op that breaks a rule of this hardware, and the rule."),
    ] = None,
    as_json: Json = False,
) -> None:
    """Show inputs, states, ops, weights and what may not load."""
    path = inputs.resolve_path(str(package))
    from coreml_run.commands import inspection, reports

    report = inspection.inspect_package(path, function, target=target)
    console.print_report(report, lambda: reports.format_inspection(report), as_json)


@passing_on(
    app, "lm-eval", "coreml-run lm-eval --model coreml --model_args pretrained=bundle --tasks piqa"
)
def lm_eval(arguments: list[str]) -> None:
    """Run lm-eval with its own arguments, and with `--model coreml` for a bundle."""
    require_extra("coreml-run", "lm-eval", "lm-eval", "lm_eval", "transformers")
    from coreml_run.commands.harness import run_harness

    run_harness(arguments)


def main(argv: Sequence[str] | None = None) -> int:
    return command.run(app, "coreml-run", argv, bar)
