"""What the tools' command lines have in common: arguments, the progress bar and a verdict."""

from collections.abc import Iterable
from typing import Annotated, Any

import typer

from ckpt_run.limits import MAX_KL, MIN_COSINE
from manifest_common import Check, CheckFailed
from manifest_common.terminal import console

_MODEL = "Hub id, checkpoint folder, .safetensors file, or - for the previous step's output."
Model = Annotated[str, typer.Argument(metavar="MODEL", help=_MODEL)]
Revision = Annotated[
    str | None, typer.Option(metavar="REV", help="Branch, tag or commit of a Hub id.")
]
Device = Annotated[str, typer.Option(metavar="NAME", help="cpu, cuda, cuda:N or mps.")]
Data = Annotated[
    str | None,
    typer.Option(metavar="FILE", help="Rows to measure on, or -. Default: built-in text."),
]
MaxKl = Annotated[
    float | None, typer.Option(metavar="X", min=0, help="Exit with 3 if the mean KL is above this.")
]
MinCosine = Annotated[
    float | None,
    typer.Option(metavar="X", max=1, help="Exit with 3 if an encoder's mean cosine is below this."),
]
MaxDrop = Annotated[
    float | None,
    typer.Option(
        metavar="POINTS",
        min=0,
        help="Exit with 3 if the accuracy or rank correlation on labelled rows falls by more "
        "points than this: 0.5 allows 92.0% to become 91.5%. Default: no limit.",
    ),
]
_TOTAL = "Exit with 3 if the {} against the original model is {}. Default {}; `none` lifts it."
MaxTotalKl = Annotated[
    str | None, typer.Option(metavar="X", help=_TOTAL.format("KL", "higher", MAX_KL))
]
MinTotalCosine = Annotated[
    str | None, typer.Option(metavar="X", help=_TOTAL.format("cosine", "lower", MIN_COSINE))
]
Force = Annotated[bool, typer.Option("--force", help="Replace an existing output.")]
Json = Annotated[bool, typer.Option("--json", help="Print JSON, even on a terminal.")]


def bar(items: Iterable[Any], description: str, total: float | None) -> Iterable[Any]:
    from rich.console import Console
    from rich.progress import track

    return track(items, description, total, console=Console(stderr=True), transient=True)


def print_measured(found: Any, checks: Iterable[Check], as_json: bool) -> None:
    """`found` is a `Fidelity`."""
    console.print_report(found.to_dict(), lambda: console.format_table(found.table_rows()), as_json)
    if failed := [f"{c.name} is {console.format_check(c)}" for c in checks if not c.passed]:
        raise CheckFailed(f"check failed: {', '.join(failed)}")
