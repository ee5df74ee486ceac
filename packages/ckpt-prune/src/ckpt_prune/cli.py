"""The `ckpt-prune` command: parse, call the library, print."""

from collections.abc import Sequence
from enum import StrEnum
from typing import Annotated, Any

import typer

from ckpt_prune.commands import reports
from ckpt_prune.layer_lists import parse_layers
from ckpt_run.flags import (
    Data,
    Device,
    Force,
    Json,
    MaxTotalKl,
    MinTotalCosine,
    Model,
    Revision,
    bar,
)
from manifest_common.errors import ToolError, UsageError
from manifest_common.manifest import CheckFailed
from manifest_common.terminal import command, console

app = typer.Typer(
    **command.app_settings(
        "Cut a safetensors checkpoint to fewer layers or fewer tokens.",
        "ckpt-prune prune MODEL --drop 3 --calib calib.jsonl -o pruned",
    )
)


class Precision(StrEnum):
    FLOAT32 = "float32"
    BFLOAT16 = "bfloat16"


def _option(metavar: str, text: str, *names: str) -> Any:
    return typer.Option(*names, metavar=metavar, help=text)


MinParams = Annotated[str | None, _option("N", "Fewest text parameters, such as 330M.")]
MaxParams = Annotated[
    str | None, _option("N", "Most text parameters, such as 350M, 1.5B or 350,000,000.")
]
Dtype = Annotated[
    Precision,
    typer.Option(help="Precision to score and repair in. The output keeps the input's types."),
]
ShardSize = Annotated[
    str, _option("SIZE", "Most tensor bytes in one file. A larger tensor gets a file to itself.")
]
_CALIB = "Rows from calib-data, or - for a pipe."


@app.command(epilog=command.examples("ckpt-prune measure Qwen/Qwen3.5-0.8B"))
def measure(model: Model, revision: Revision = None, as_json: Json = False) -> None:
    """Show parameters and bytes by part, by layer and at each depth."""
    from ckpt_prune.commands import measuring

    found = measuring.measure(model, revision=revision)
    console.print_report(found, lambda: reports.measurement(found), as_json)


@app.command(epilog=command.examples("ckpt-prune score ./model --calib calib.jsonl"))
def score(
    model: Model,
    calib: Annotated[str | None, _option("FILE", f"{_CALIB} Default: the model's own.")] = None,
    device: Device = "cpu",
    dtype: Dtype = Precision.FLOAT32,
    revision: Revision = None,
    as_json: Json = False,
) -> None:
    """Chart how much each layer matters."""
    from ckpt_prune.commands import importance

    found = importance.score(model, calib, revision=revision, device=device, dtype=dtype.value)
    console.print_report(found, lambda: reports.scores(found), as_json)


@app.command(
    epilog=command.examples(
        "ckpt-prune prune ./model --drop 3 --calib calib.jsonl -o pruned",
        "ckpt-prune prune ./model --drop-layers 3,7-9 -o pruned",
        "ckpt-prune prune Qwen/Qwen3.5-0.8B --min-params 330M --max-params 350M -o small",
    )
)
def prune(
    model: Model,
    output: Annotated[str | None, _option("DIR", "Folder to write.", "-o", "--output")] = None,
    layers: Annotated[
        int | None, _option("N", "Keep the first N layers. A hybrid stack is cut in whole blocks.")
    ] = None,
    drop_layers: Annotated[
        list[str] | None, _option("LIST", "Drop these layers, counted from 0: 3,7-9.")
    ] = None,
    drop: Annotated[
        int | None, _option("N", "Drop the N least harmful, on --calib or the model's own rows.")
    ] = None,
    min_params: MinParams = None,
    max_params: MaxParams = None,
    calib: Annotated[str | None, _option("FILE", f"{_CALIB} Measures and repairs the cut.")] = None,
    no_repair: Annotated[
        bool, typer.Option("--no-repair", help="With --calib or --drop: change no weight.")
    ] = False,
    max_kl: Annotated[
        float | None,
        _option(
            "X", "Exit with 3 if the KL on held-out rows is above this. Needs --calib or --drop."
        ),
    ] = None,
    data: Data = None,
    max_total_kl: MaxTotalKl = None,
    min_total_cosine: MinTotalCosine = None,
    no_verify: Annotated[
        bool, typer.Option("--no-verify", help="With --calib or --drop: no reload, and no total.")
    ] = False,
    keep_vision: Annotated[
        bool, typer.Option("--keep-vision", help="Keep a multimodal model multimodal.")
    ] = False,
    max_shard_size: ShardSize = "5GB",
    device: Device = "cpu",
    dtype: Dtype = Precision.FLOAT32,
    revision: Revision = None,
    dry_run: Annotated[
        bool,
        typer.Option("--dry-run", help="Print the plan only. Runs the model if scores choose."),
    ] = False,
    force: Force = False,
    as_json: Json = False,
) -> None:
    """Write a checkpoint with fewer layers."""
    from ckpt_prune.commands import pruning
    from ckpt_prune.commands.options import Flags
    from ckpt_prune.cuts.selection import Selection

    named = parse_layers(",".join(drop_layers)) if drop_layers else None
    selection = Selection(layers, named, drop, _count(min_params), _count(max_params))
    shared: Flags = {
        "calib": calib,
        "repair": not no_repair,
        "keep_vision": keep_vision,
        "max_shard_size": max_shard_size,
        "revision": revision,
        "device": device,
        "dtype": dtype.value,
        "max_kl": max_kl,
        "data": data,
        "max_total_kl": max_total_kl,
        "min_total_cosine": min_total_cosine,
        "verify": not no_verify,
    }
    if dry_run:
        plan = pruning.plan(model, selection, **shared)
        planned = plan.to_json() | {"needs": vars(plan.needs)}
        console.print_report(planned, lambda: reports.plan(planned), as_json)
        return
    if output is None:
        raise UsageError("give the folder to write with -o, or pass --dry-run")
    manifest = pruning.prune(model, output, selection, force=force, **shared)
    console.print_manifest(manifest, reports.cut_summary(manifest.results), as_json)


@app.command(
    epilog=command.examples(
        "calib-data build queries.csv --tokenizer ./model --samples all -o rows.jsonl",
        "ckpt-prune vocab ./model --keep rows.jsonl -o cut",
        "ckpt-run compare ./model cut",
    )
)
def vocab(
    model: Model,
    keep: Annotated[
        list[str],
        _option("FILE", "Rows in MODEL's tokenizer whose tokens stay, or -. May be repeated."),
    ],
    output: Annotated[str, _option("DIR", "Folder to write.", "-o", "--output")],
    max_tokens: Annotated[
        int | None,
        _option(
            "N",
            "Most tokens to keep. What the rows leave of it goes to the likeliest pieces, so "
            "their rare words show. Default: the rows' tokens, hidden among three times as many.",
        ),
    ] = None,
    max_total_kl: MaxTotalKl = None,
    min_total_cosine: MinTotalCosine = None,
    max_shard_size: ShardSize = "5GB",
    device: Device = "cpu",
    revision: Revision = None,
    force: Force = False,
    as_json: Json = False,
) -> None:
    """Write a checkpoint with only the tokens that your text needs.

    No model is run unless the total is given a limit. Later steps measure it on some of the rows,
    which are saved beside the folder as DIR.held-out.jsonl.
    """
    from ckpt_prune.commands import vocab_cut

    manifest = vocab_cut.vocab(
        model,
        output,
        keep,
        max_tokens=max_tokens,
        max_shard_size=max_shard_size,
        max_total_kl=max_total_kl,
        min_total_cosine=min_total_cosine,
        revision=revision,
        device=device,
        force=force,
    )
    console.print_manifest(manifest, reports.vocab_summary(manifest), as_json)


@app.command(epilog=command.examples("ckpt-prune validate pruned --max-params 350M"))
def validate(
    model: Model,
    min_params: MinParams = None,
    max_params: MaxParams = None,
    revision: Revision = None,
    as_json: Json = False,
) -> None:
    """Check that the config describes the tensors, and the size."""
    from ckpt_prune.commands import validation

    found = validation.validate(
        model, revision=revision, min_params=_count(min_params), max_params=_count(max_params)
    )
    console.print_report(found, lambda: reports.validation(found), as_json)
    if found.problems:
        more = f" (and {len(found.problems) - 1} more)" if found.problems[1:] else ""
        raise ToolError(f"{model} is not valid: {found.problems[0]}{more}")
    for check in found.checks:
        if not check.passed:
            raise CheckFailed(f"check failed: {check.name} is {console.format_check(check)}")


def _count(text: str | None) -> int | None:
    from ckpt_prune.cuts.selection import parse_count

    return None if text is None else parse_count(text)


def main(argv: Sequence[str] | None = None) -> int:
    return command.run(app, "ckpt-prune", argv, bar)
