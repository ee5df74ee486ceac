"""The `ckpt-prune` command: parse, call the library, print."""

from collections.abc import Sequence
from typing import Annotated

import typer

from ckpt_prune.commands import reports
from ckpt_prune.options import Dtype, MaxParams, MinParams, Prune, Vocab
from ckpt_run.asking.command_line import bar, require_passed, subcommand
from ckpt_run.asking.common import (
    Device,
    Json,
    Model,
    Revision,
)
from ckpt_run.asking.flags import Flag
from ckpt_run.options import Samples
from manifest_common.errors import ToolError
from manifest_common.terminal import command, console

app = typer.Typer(
    **command.app_settings(
        "Cut a safetensors checkpoint to fewer layers or fewer tokens.",
        "ckpt-prune prune MODEL --drop 3 --calib calib.jsonl -o pruned",
    )
)


@subcommand(app, "ckpt-prune measure Qwen/Qwen3.5-0.8B")
def measure(model: Model, revision: Revision = None, as_json: Json = False) -> None:
    """Show parameters and bytes by part, by layer and at each depth."""
    from ckpt_prune.commands import measuring

    found = measuring.measure(model, revision=revision)
    console.print_report(found, lambda: reports.measurement(found), as_json)


@subcommand(app, "ckpt-prune score ./model --calib calib.jsonl")
def score(
    model: Model,
    calib: Annotated[str | None, Flag("Rows from calib-data, or - for a pipe.", "FILE")] = None,
    samples: Samples = None,
    device: Device = "cpu",
    dtype: Dtype = "float32",
    revision: Revision = None,
    as_json: Json = False,
) -> None:
    """Chart how much each layer matters."""
    from ckpt_prune.commands import importance

    found = importance.score(
        model, calib, samples=samples, revision=revision, device=device, dtype=dtype
    )
    console.print_report(found, lambda: reports.scores(found), as_json)


@subcommand(
    app,
    "ckpt-prune prune ./model --drop 3 --calib calib.jsonl -o pruned",
    "ckpt-prune prune ./model --drop-layers 3,7-9 -o pruned",
    "ckpt-prune prune Qwen/Qwen3.5-0.8B --min-params 330M --max-params 350M -o small",
)
def prune(
    asked: Prune,
    dry_run: Annotated[bool, Flag("Print the plan only. Runs the model if scores choose.")] = False,
    as_json: Json = False,
) -> None:
    """Write a checkpoint with fewer layers."""
    from ckpt_prune.commands import pruning

    if dry_run:
        plan = pruning.plan(**asked.without_output())
        planned = plan.to_json() | {"needs": vars(plan.needs)}
        console.print_report(planned, lambda: reports.plan(planned), as_json)
        return
    manifest = pruning.prune(**vars(asked))
    console.print_manifest(manifest, reports.cut_summary(manifest.results), as_json)


@subcommand(
    app,
    "calib-data build queries.csv --tokenizer ./model --samples all -o rows.jsonl",
    "ckpt-prune vocab ./model --keep rows.jsonl -o cut",
    "ckpt-run compare ./model cut",
)
def vocab(asked: Vocab, as_json: Json = False) -> None:
    """Write a checkpoint with only the tokens that your text needs.

    No model is run unless the total is given a limit. Later steps measure it on some of the rows,
    which are saved beside the folder as DIR.held-out.jsonl.
    """
    from ckpt_prune.commands import vocab_cut

    manifest = vocab_cut.vocab(**vars(asked))
    console.print_manifest(manifest, reports.vocab_summary(manifest), as_json)


@subcommand(app, "ckpt-prune validate pruned --max-params 350M")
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
        model, revision=revision, min_params=min_params, max_params=max_params
    )
    console.print_report(found, lambda: reports.validation(found), as_json)
    if found.problems:
        more = f" (and {len(found.problems) - 1} more)" if found.problems[1:] else ""
        raise ToolError(f"{model} is not valid: {found.problems[0]}{more}")
    require_passed(found.checks)


def main(argv: Sequence[str] | None = None) -> int:
    return command.run(app, "ckpt-prune", argv, bar)
