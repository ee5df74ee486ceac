"""The `calib-data` command."""

import gc
import os
import sys
from collections.abc import Sequence
from typing import TYPE_CHECKING, Annotated, Any, Literal

import typer

from calib_data.options import (
    DEFAULT_SAMPLES,
    BosPolicy,
    Options,
    Order,
    Side,
    Source,
)
from ckpt_run import flags
from ckpt_run.records.options import Format, TextUnit, unescape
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


def _option(flag: str, metavar: str | None, text: str) -> Any:
    return typer.Option(*flag.split(), metavar=metavar, help=text)


@app.command(
    epilog=command.examples(
        "calib-data build notes.txt --tokenizer MODEL --pack --seq-len 128 -o calib.jsonl",
        "calib-data build queries.csv --tokenizer MODEL --stratify category -o calib.npz",
        "calib-data build test.csv --tokenizer MODEL --label-column category -o test.jsonl",
        "calib-data build chats.jsonl notes.txt --weights 3,1 --tokenizer MODEL -o imatrix.txt",
        "calib-data build hf:allenai/c4:en --max-records 50000 --tokenizer MODEL > c4.jsonl",
    )
)
def build(
    sources: Annotated[
        list[str],
        typer.Argument(
            metavar="SOURCE...", help="Files, folders, - or hf:NAME[@REV][:CONFIG[:SPLIT]]."
        ),
    ],
    tokenizer: Annotated[
        str,
        _option(
            "--tokenizer",
            "MODEL",
            "Hub id, model folder, bundle, or - for the previous step's output. "
            "No weights are fetched.",
        ),
    ],
    revision: flags.Revision = None,
    output: Annotated[
        str | None,
        _option("-o --output", "FILE", "A .jsonl, .npz or .txt file. Default: rows on stdout."),
    ] = None,
    samples: Annotated[
        str | None,
        _option(
            "--samples",
            "N|all",
            f"Rows to write. Default: up to {DEFAULT_SAMPLES}, sampled; all with --label-column.",
        ),
    ] = None,
    seq_len: Annotated[
        int | None,
        _option(
            "--seq-len",
            "N",
            "Longest row. Default: the model's max_seq_length, or up to 512.",
        ),
    ] = None,
    seed: Annotated[int, _option("--seed", "N", "Seed of the sample.")] = 0,
    stratify: Annotated[
        list[str] | None, _option("--stratify", "COL,...", "Keep these columns' proportions.")
    ] = None,
    weights: Annotated[
        str | None, _option("--weights", "W,...", "Each source's share. Default: by size.")
    ] = None,
    exact: Annotated[
        bool, _option("--exact", None, "Fail, not warn, when there are too few rows.")
    ] = False,
    min_length: Annotated[
        int, _option("--min-length", "N", "Drop records with fewer tokens, special ones aside.")
    ] = 1,
    keep_duplicates: Annotated[
        bool,
        _option(
            "--keep-duplicates", None, "Keep repeated records, and those with the same tokens."
        ),
    ] = False,
    exclude: Annotated[
        list[str] | None, _option("--exclude", "FILE", "Keep this file's text out. Repeatable.")
    ] = None,
    holdout: Annotated[
        int, _option("--holdout", "N", "Rows of a disjoint set, for --holdout-output.")
    ] = 0,
    holdout_output: Annotated[
        str | None, _option("--holdout-output", "FILE", "Where the evaluation set goes.")
    ] = None,
    pack: Annotated[
        bool, _option("--pack", None, "Join and split records into rows of exactly --seq-len.")
    ] = False,
    separator: Annotated[
        str | None,
        _option(
            "--separator",
            "TEXT|eos",
            r"With --pack: put after each record, such as '\n'. Default: nothing.",
        ),
    ] = None,
    bos: Annotated[
        BosPolicy, _option("--bos", None, "What the tokenizer's special tokens wrap when packing.")
    ] = "row",
    keep_tail: Annotated[
        bool, _option("--keep-tail", None, "Keep the last, shorter packed row.")
    ] = False,
    pad: Annotated[bool, _option("--pad", None, "Pad every row to --seq-len.")] = False,
    padding_side: Annotated[
        Side | None,
        _option("--padding-side", None, "For --pad or an .npz. Default: the tokenizer's."),
    ] = None,
    order: Annotated[
        Order,
        _option("--order", None, "Order of the records; ascending and descending go by length."),
    ] = "read",
    text_column: Annotated[
        list[str] | None,
        _option("--text-column", "COL[,COL]", "The column to read, or two for pairs."),
    ] = None,
    ignore_column: Annotated[
        list[str] | None, _option("--ignore-column", "COL,...", "Columns that are not the text.")
    ] = None,
    label_column: Annotated[
        str | None,
        _option(
            "--label-column",
            "COL",
            "Carry this column's class or score, and the text, for the accuracy that "
            "coreml-run compare reports. Repeated records stay, except under --holdout.",
        ),
    ] = None,
    template: Annotated[
        str | None, _option("--template", "TEXT", "Make text from columns: '{a} {b[0].c}'.")
    ] = None,
    as_chat: Annotated[bool, _option("--as-chat", None, "Wrap plain text as a user turn.")] = False,
    chat_template: Annotated[
        str | None,
        _option("--chat-template", "FILE", "A Jinja file to use in place of the model's."),
    ] = None,
    clean: Annotated[
        bool, _option("--clean", None, "Trim text, compose accents, replace no-break spaces.")
    ] = False,
    source_format: Annotated[
        Format | None,
        _option("--format", None, "How to read the sources. Default: by ending and content."),
    ] = None,
    encoding: Annotated[
        str | None, _option("--encoding", "NAME", "For files that are not Unicode, such as cp1252.")
    ] = None,
    text_unit: Annotated[
        TextUnit, _option("--text-unit", None, "What one record is in a text file.")
    ] = "line",
    config: Annotated[str | None, _option("--config", "NAME", "Config of a Hub data set.")] = None,
    split: Annotated[
        str, _option("--split", "NAME", "Split of a Hub or save_to_disk data set.")
    ] = "train",
    max_records: Annotated[
        int | None, _option("--max-records", "N", "Read only the first N of each source.")
    ] = None,
    skip_invalid: Annotated[
        bool, _option("--skip-invalid", None, "Count bad rows and go on.")
    ] = False,
    preview: Annotated[
        int, _option("--preview", "N", "Show the first N rows, decoded, on stderr.")
    ] = 0,
    force: flags.Force = False,
    as_json: flags.Json = False,
) -> None:
    """Sample, tokenize and shape records into calibration rows."""
    options = Options(
        format=source_format,
        encoding=encoding,
        text_unit=text_unit,
        config=config,
        split=split,
        max_records=max_records,
        skip_invalid=skip_invalid,
        text_column=",".join(text_column or ()),
        ignore_column=",".join(ignore_column or ()),
        label_column=label_column,
        template=unescape(template),
        as_chat=as_chat,
        chat_template=chat_template,
        clean=clean,
        samples=None if samples is None else _samples(samples),
        exact=exact,
        seed=seed,
        stratify=",".join(stratify or ()),
        keep_duplicates=keep_duplicates,
        exclude=exclude or (),
        holdout=holdout,
        min_length=min_length,
        seq_len=seq_len,
        pack=pack,
        separator=unescape(separator),
        bos=bos,
        keep_tail=keep_tail,
        pad=pad,
        padding_side=padding_side,
        order=order,
    )
    weighted = _weighted(sources, weights)
    output = None if output == "-" else output
    if as_json and output is None:
        raise UsageError("--json needs -o FILE: rows on stdout have no manifest")
    if preview < 0:
        raise UsageError(f"--preview must be a whole number from 0, not {preview}")
    if any(source.startswith("hf:") for source in (*sources, *(exclude or ()))):
        os.environ["USE_TORCH"] = "0"  # or datasets imports torch wherever it is installed

    from calib_data.commands.publishing import run_build
    from calib_data.rows.writers import write_jsonl

    rows, manifest = run_build(
        weighted, tokenizer, revision, options, output, holdout_output, force
    )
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


@app.command(
    epilog=command.examples(
        "calib-data stats calib.jsonl",
        "calib-data build notes.txt --tokenizer MODEL | calib-data stats - --tokenizer MODEL",
    )
)
def stats(
    file: Annotated[str, typer.Argument(metavar="FILE", help="Rows as .jsonl or .npz, or -.")],
    tokenizer: Annotated[
        str | None, _option("--tokenizer", "MODEL", "For rows that have no manifest.")
    ] = None,
    revision: flags.Revision = None,
    as_json: flags.Json = False,
) -> None:
    """Show lengths, vocabulary coverage, padding and special tokens."""
    from calib_data.commands import statistics

    report = statistics.stats(file, tokenizer, revision=revision)
    console.print_report(report, report.readable, as_json)


def _samples(text: str) -> int | Literal["all"]:
    if text.lower() == "all":
        return "all"
    if not text.isdecimal():
        raise UsageError(f"--samples takes a whole number or `all`, not {text!r}")
    return int(text)


def _weighted(sources: list[str], weights: str | None) -> list[Source]:
    if weights is None:
        return [Source(source) for source in sources]
    try:
        pairs = list(zip(sources, map(float, weights.split(",")), strict=True))
    except ValueError:
        raise UsageError(
            f"--weights takes one number for each source ({len(sources)} here), as in 3,1"
        ) from None
    weighted = [Source(*pair) for pair in pairs]
    if len(weighted) == 1:
        raise UsageError("--weights needs two sources or more")
    return weighted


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
    thresholds = gc.get_threshold()
    gc.set_threshold(200_000)
    try:
        return command.run(app, "calib-data", argv, flags.bar)
    finally:
        gc.set_threshold(*thresholds)
