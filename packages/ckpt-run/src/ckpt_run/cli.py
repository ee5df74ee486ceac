"""The command line. It parses and prints; the work is in the library."""

from collections.abc import Sequence
from typing import Annotated

import typer

from ckpt_run.flags import (
    Data,
    Device,
    Json,
    MaxKl,
    MinCosine,
    Model,
    Revision,
    bar,
    print_measured,
)
from manifest_common.terminal import command

_EXAMPLE = "ckpt-run compare MODEL int4 --data eval.jsonl --max-kl 0.1"
app = typer.Typer(**command.app_settings("Run a checkpoint, and measure it.", _EXAMPLE))
app.callback()(lambda: None)  # keeps a lone command's name on the command line


@app.command(epilog=command.examples(_EXAMPLE))
def compare(
    model: Model,
    candidate: Annotated[
        str, typer.Argument(metavar="CANDIDATE", help="The checkpoint to judge, given as MODEL is.")
    ],
    data: Data = None,
    max_kl: MaxKl = None,
    min_cosine: MinCosine = None,
    device: Device = "cpu",
    revision: Revision = None,
    as_json: Json = False,
) -> None:
    """Measure how far a checkpoint's outputs are from another's."""
    from ckpt_run.measuring.comparison import compare_checkpoints

    found = compare_checkpoints(model, candidate, data, device=device, revision=revision)
    print_measured(found.to_dict(), found.checks(max_kl, min_cosine), as_json)


def main(argv: Sequence[str] | None = None) -> int:
    return command.run(app, "ckpt-run", argv, bar)
