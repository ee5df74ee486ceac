"""The `calib-data` command."""

import os
import sys
from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Annotated

import typer

from calib_data.options import Build
from ckpt_run.asking.command_line import bar, subcommand
from ckpt_run.asking.common import Json, Revision
from ckpt_run.asking.flags import Flag
from manifest_common import UsageError
from manifest_common.terminal import command, console

if TYPE_CHECKING:
    from calib_data.rows.calibration_set import CalibrationSet

app = typer.Typer(
    **command.app_settings(
        "Turn text, chats or token ids into a calibration set.",
        "calib-data build notes.txt --tokenizer MODEL --pack --seq-len 128 -o calib.jsonl",
    )
)


@subcommand(
    app,
    "calib-data build notes.txt --tokenizer MODEL --pack --seq-len 128 -o calib.jsonl",
    "calib-data build queries.csv --tokenizer MODEL --stratify category -o calib.npz",
    "calib-data build test.csv --tokenizer MODEL --label-column category -o test.jsonl",
    "calib-data build chats.jsonl notes.txt --weights 3,1 --tokenizer MODEL -o imatrix.txt",
    "calib-data build hf:allenai/c4:en --max-records 50000 --tokenizer MODEL > c4.jsonl",
)
def build(
    asked: Build,
    preview: Annotated[int, Flag("Show the first N rows, decoded, on stderr.", "N", least=0)] = 0,
    as_json: Json = False,
) -> None:
    """Sample, tokenize and shape records into calibration rows."""
    if asked.output == "-":
        asked = replace(asked, output=None)
    if as_json and asked.output is None:
        raise UsageError("--json needs -o FILE: rows on stdout have no manifest")
    if any(str(source).startswith("hf:") for source in (*asked.sources, *asked.options.exclude)):
        os.environ["USE_TORCH"] = "0"  # or datasets imports torch wherever it is installed

    from calib_data.commands.publishing import run_build
    from calib_data.rows.writers import write_jsonl

    rows, manifest = run_build(asked)
    for index in range(min(preview, len(rows))):
        console.note(
            f"row {index + 1} ({len(rows.rows[index].ids):,} tokens): {rows.text(index)!r}"
        )
    if manifest:
        console.print_manifest(manifest, _summary(rows), as_json)
    else:
        write_jsonl(rows, sys.stdout.buffer)
        if sys.stderr.isatty():
            console.note(console.format_table(_summary(rows).items()))
        elif rows.results["dropped"]:  # no manifest will say so
            summary = _summary(rows)
            console.note(
                f"{summary['records']} records are in the rows; left out: {summary['dropped']}"
            )


@subcommand(
    app,
    "calib-data stats calib.jsonl",
    "calib-data build notes.txt --tokenizer MODEL | calib-data stats - --tokenizer MODEL",
)
def stats(
    file: Annotated[str, Flag("Rows as .jsonl or .npz, or -.", "FILE", argument=True)],
    tokenizer: Annotated[str | None, Flag("For rows that have no manifest.", "MODEL")] = None,
    revision: Revision = None,
    as_json: Json = False,
) -> None:
    """Show lengths, vocabulary coverage, padding and special tokens."""
    from calib_data.commands import statistics

    report = statistics.stats(file, tokenizer, revision=revision)
    console.print_report(report, report.readable, as_json)


def _summary(rows: "CalibrationSet") -> dict[str, object]:
    results = rows.results
    summary: dict[str, object] = {
        "rows": f"{len(rows):,} of {'' if rows.packed else 'up to '}{rows.seq_len:,} tokens",
        "tokens": results["tokens"]["real"],
        "records": f"{results['chosen']:,} of {results['read']:,}",
    }
    if strata := results.get("strata"):
        summary["strata"] = (
            f"{sum(bool(s['chosen']) for s in strata.values()):,} of {len(strata):,}"
        )
    for key in ("dropped", "changed", "tokens_left_out"):
        if counts := results[key]:
            listed = ", ".join(f"{count:,} {reason}" for reason, count in counts.items())
            summary[key.replace("_", " ")] = listed.replace("_", " ")
    return summary


def main(argv: Sequence[str] | None = None) -> int:
    # Records hold no cycles, and at the default pace the collector spends seconds proving it.
    with command.collecting_seldom():
        return command.run(app, "calib-data", argv, bar)
