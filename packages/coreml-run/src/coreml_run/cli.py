"""The `coreml-run` command line."""

import json
import sys
from collections.abc import Sequence
from functools import partial
from itertools import cycle
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

import typer

from ckpt_run import flags
from ckpt_run.limits import Limit
from ckpt_run.records.options import unescape
from manifest_common.artifacts import inputs
from manifest_common.errors import UsageError
from manifest_common.manifest import CheckFailed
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

_PACKAGE = "An .mlpackage, a bundle folder, or - for the previous step's output."
_DATA = "Token rows, .npz, JSON Lines of named inputs, an image, a folder of images, or -."

Package = Annotated[str, typer.Argument(metavar="PKG", help=_PACKAGE)]
Function = Annotated[
    str | None,
    typer.Option(metavar="NAME", help="A function of a multifunction package, not its default."),
]
Backend = Annotated[
    Literal["torch", "coreml"], typer.Option(help="PyTorch, or Apple's runtime (macOS only).")
]
ComputeUnits = Annotated[
    Literal["auto", "all", "cpu-only", "cpu-and-gpu", "cpu-and-ne"],
    typer.Option(
        help="For coreml: the hardware that it may use. "
        "auto is cpu-and-gpu for a package with states, "
        "cpu-and-ne for an anemll bundle, and otherwise all."
    ),
]
SampleLimit = Annotated[
    int | None, typer.Option(metavar="N", min=1, help="Use only the first N samples.")
]
Resize = Annotated[
    Literal["crop", "stretch", "none"],
    typer.Option(
        help="For an image of a size that the model does not take: scale it and crop the centre, "
        "stretch it, or refuse it."
    ),
]


@app.command(
    epilog=command.examples(
        "coreml-run predict bundle --text 'I lost my card'",
        "coreml-run predict bundle --data queries.csv --text-column query -o answers.jsonl",
        "coreml-run predict bundle --text 'Who wrote it?' --text-pair 'Ada wrote it in 1843.'",
        "coreml-run predict resnet.mlpackage --data photos/ --top-k 5",
    )
)
def predict(
    package: Package,
    data: Annotated[
        list[str] | None,
        typer.Option(
            metavar="FILE",
            help="For an encoder, texts: a text file, JSON, a table or -, as calib-data reads. "
            f"Each gets one answer, in order. Or: {_DATA} May be repeated.",
        ),
    ] = None,
    text: Annotated[
        list[str] | None,
        typer.Option("--text", metavar="TEXT", help="A text for an encoder. May be repeated."),
    ] = None,
    text_pair: Annotated[
        list[str] | None,
        typer.Option(
            metavar="TEXT",
            help="The second text of a pair, such as a question's context: one for each --text, "
            "or several for a single --text.",
        ),
    ] = None,
    text_column: Annotated[
        str | None,
        typer.Option(
            metavar="COL[,COL]",
            help="The column or key that holds the text, or two for pairs. Default: those "
            "that calib-data takes.",
        ),
    ] = None,
    ignore_column: Annotated[
        str | None, typer.Option(metavar="COL[,COL]", help="Columns that are no part of the text.")
    ] = None,
    template: Annotated[
        str | None, typer.Option(metavar="TEXT", help="Make text from columns: '{a} {b[0].c}'.")
    ] = None,
    encoding: Annotated[
        str | None, typer.Option(metavar="NAME", help="Of files that are not Unicode: cp1252, say.")
    ] = None,
    text_format: Annotated[
        Literal["text", "lines", "json", "jsonl", "csv", "tsv", "parquet", "arrow"] | None,
        typer.Option(
            "--format",
            help="How to read texts. `lines` is `text`, and `jsonl` is `json`. Default: by the "
            "ending, or else by the content.",
        ),
    ] = None,
    prompt: Annotated[
        str | None,
        typer.Option(
            metavar="NAME[,NAME]",
            help="A prompt saved with the model, or `none`; two for an embedder's pairs, as in "
            "query,document. Default: the model's default prompt.",
        ),
    ] = None,
    tokenizer: Annotated[
        str | None,
        typer.Option(
            metavar="MODEL",
            help="Hub id or folder with the tokenizer for texts. Default: the bundle's, or that "
            "of the checkpoint in the package's manifest.",
        ),
    ] = None,
    output: Annotated[
        str | None,
        typer.Option(
            "--output",
            "-o",
            metavar="FILE",
            help="Write .npz or .jsonl, with a manifest. Default: stdout.",
        ),
    ] = None,
    force: flags.Force = False,
    top_k: Annotated[
        int | None, typer.Option(metavar="K", min=1, help="Keep only the top K classes or scores.")
    ] = None,
    keep_state: Annotated[
        bool, typer.Option("--keep-state", help="Carry the state from one sample to the next.")
    ] = False,
    samples: SampleLimit = None,
    resize: Resize = "crop",
    function: Function = None,
    backend: Backend = "torch",
    device: flags.Device = "cpu",
    compute_units: ComputeUnits = "auto",
    as_json: flags.Json = False,
) -> None:
    """Run a package on texts or other data, one JSON line for each."""
    inputs.one_stdin(package, tokenizer, *(data or ()))
    texts = _paired(text or [], text_pair or [])
    if bool(data) == bool(texts):
        raise UsageError("give either --text or --data")
    if force and output is None:
        raise UsageError("--force needs --output")
    path = inputs.resolve_path(package)
    from coreml_run.commands import prediction, reports

    predictions = prediction.predict(
        path,
        data or (),
        texts=texts,
        text_format=text_format,
        text_column=text_column or (),
        ignore_column=ignore_column or (),
        template=unescape(template),
        encoding=encoding,
        prompt=prompt or (),
        tokenizer=tokenizer,
        function=function,
        backend=backend,
        device=device,
        compute_units=compute_units,
        samples=samples,
        resize=resize,
        keep_state=keep_state,
        top_k=top_k,
    )
    if output is not None:
        manifest = predictions.save(output, force=force)
        console.print_manifest(manifest, {"samples": len(predictions)}, as_json)
        return
    readable = sys.stdout.isatty() and not as_json
    for result in predictions:
        line = reports.format_prediction(result) if readable else json.dumps(result.to_json())
        print(line, flush=True)


def _paired(texts: list[str], seconds: list[str]) -> Sequence[str | Sequence[str]]:
    if not seconds:
        return texts
    if len(texts) not in (1, len(seconds)):
        raise UsageError("give one --text, or as many as there are of --text-pair")
    return list(zip(cycle(texts), seconds))


@app.command(
    epilog=command.examples(
        "coreml-run compare HuggingFaceTB/SmolLM2-135M-Instruct bundle --max-kl 0.1",
        "coreml-run compare fp16.mlpackage w8a8.mlpackage --data rows.jsonl --min-cosine 0.99",
        "coreml-run compare MODEL bundle --data labelled.jsonl --max-drop 0.5",
        "coreml-run compare bundle --data rows.jsonl",
    )
)
def compare(
    reference: Annotated[
        str,
        typer.Argument(
            metavar="MODEL",
            help="The reference: a checkpoint (Hub id, folder or .safetensors file), an "
            ".mlpackage, a bundle folder, or - for the previous step's output.",
        ),
    ],
    candidate: Annotated[
        str | None,
        typer.Argument(
            metavar="PKG",
            help="The package to measure. Without it, the first is compared with itself in "
            "float32, or under --backend coreml, Apple's runtime with PyTorch.",
        ),
    ] = None,
    data: Annotated[
        list[str] | None,
        typer.Option(
            metavar="FILE",
            help=f"{_DATA} For a checkpoint: rows, or else built-in text. Rows from "
            "`calib-data build --label-column` add both sides' accuracy or rank correlation.",
        ),
    ] = None,
    tolerance: Annotated[
        float | None,
        typer.Option(
            metavar="X", min=0, help="The relative error that counts as parting. Default: 0.05."
        ),
    ] = None,
    max_kl: flags.MaxKl = None,
    min_cosine: flags.MinCosine = None,
    max_error: Annotated[
        float | None,
        typer.Option(metavar="X", min=0, help="Exit with 3 above this relative error."),
    ] = None,
    max_drop: flags.MaxDrop = None,
    max_total_kl: Annotated[
        str | None, typer.Option(metavar="X", help="Against a checkpoint, the same as --max-kl.")
    ] = None,
    min_total_cosine: Annotated[
        str | None,
        typer.Option(metavar="X", help="Against a checkpoint, the same as --min-cosine."),
    ] = None,
    revision: flags.Revision = None,
    samples: SampleLimit = None,
    resize: Resize = "crop",
    function: Function = None,
    backend: Backend = "torch",
    device: flags.Device = "cpu",
    compute_units: ComputeUnits = "auto",
    as_json: flags.Json = False,
) -> None:
    """Measure a package against a checkpoint, or against another package op by op."""
    source = data[0] if data else None
    if data and len(data) > 1:
        raise UsageError("compare takes --data once; join the files, or run it for each")
    inputs.one_stdin(reference, candidate, source)
    first = inputs.upstream_output() if inputs.is_stdin(reference) else reference
    second = None if candidate is None else inputs.resolve_path(candidate)
    from coreml_run.commands import reports
    from coreml_run.engine import backends
    from coreml_run.feeding.samples import read_samples
    from coreml_run.mlpackage import layout, package

    # Bad options, packages and data are refused before PyTorch loads.
    backends.check_backend(backend, device, compute_units)
    options: dict[str, Any] = {"backend": backend, "device": device, "compute_units": compute_units}
    options |= {"function": function, "samples": samples, "max_drop": max_drop}
    report: Comparison | CheckpointComparison
    if second and layout.is_checkpoint(Path(first)):
        resized = None if resize == "crop" else resize
        _refuse("is for two packages", tolerance=tolerance, max_error=max_error, resize=resized)
        from coreml_run.commands import total

        report = total.compare_with_checkpoint(
            first,
            second,
            data=source,
            revision=revision,
            max_kl=_either("--max-kl and --max-total-kl", max_kl, max_total_kl),
            min_cosine=_either("--min-cosine and --min-total-cosine", min_cosine, min_total_cosine),
            **options,
        )
        readable = partial(reports.format_checkpoint_comparison, report)
    else:
        _refuse(
            "needs a checkpoint and a package: compare MODEL PKG",
            revision=revision,
            max_total_kl=max_total_kl,
            min_total_cosine=min_total_cosine,
        )
        if source is None:
            raise UsageError("give --data, or a checkpoint and then a package: compare MODEL PKG")
        first = inputs.resolve_path(first)
        packages = package.open_package(first), second and package.open_package(second)
        rows = read_samples(source, packages[0], function, resize=resize)
        from coreml_run.commands import comparison

        report = comparison.compare(
            *packages,
            data=rows,
            tolerance=tolerance,
            max_kl=max_kl,
            min_cosine=min_cosine,
            max_error=max_error,
            **options,
        )
        readable = partial(reports.format_comparison, report)
    console.print_report(report, readable, as_json)
    if failed := [check for check in report.checks if not check.passed]:
        missed = ", ".join(f"{check.name} is {console.format_check(check)}" for check in failed)
        raise CheckFailed(f"check failed: {missed}")


def _refuse(reason: str, **options: object) -> None:
    for name, value in options.items():
        if value is not None:
            raise UsageError(f"--{name.replace('_', '-')} {reason}")


def _either(names: str, own: float | None, total: str | None) -> Limit:
    if own is not None and total is not None:
        raise UsageError(f"{names} are one limit; give one of them")
    return total if own is None else own


@app.command(
    epilog=command.examples(
        "coreml-run inspect model.mlpackage",
        "coreml-run inspect bundle --target neural-engine",
        "coreml-run inspect bundle --json | jq .weight_bytes",
    )
)
def inspect(
    package: Package,
    function: Function = None,
    target: Annotated[
        Literal["neural-engine"] | None,
        typer.Option(help="Also list each op that breaks a rule of this hardware, and the rule."),
    ] = None,
    as_json: flags.Json = False,
) -> None:
    """Show inputs, states, ops, weights and what may not load."""
    path = inputs.resolve_path(package)
    from coreml_run.commands import inspection, reports

    report = inspection.inspect_package(path, function, target=target)
    console.print_report(report, lambda: reports.format_inspection(report), as_json)


def main(argv: Sequence[str] | None = None) -> int:
    return command.run(app, "coreml-run", argv, flags.bar)
