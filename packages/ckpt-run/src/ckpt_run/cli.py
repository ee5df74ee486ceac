"""The command line. It parses and prints; the work is in the library."""

import sys
from collections.abc import Sequence
from typing import Annotated

import typer

from ckpt_run.flags import (
    Data,
    Device,
    Force,
    Json,
    MaxDrop,
    MaxKl,
    MinCosine,
    Model,
    Revision,
    bar,
    print_measured,
)
from ckpt_run.model.opening import open_model
from ckpt_run.model.shards import DEFAULT_MAX_SHARD_SIZE
from ckpt_run.sampling import rows
from manifest_common import UsageError
from manifest_common.terminal import command, console

_EXAMPLE = "ckpt-run compare MODEL int4 --data eval.jsonl --max-kl 0.1"
app = typer.Typer(
    **command.app_settings("Run a checkpoint, measure it, or merge an adapter.", _EXAMPLE)
)


@app.command(epilog=command.examples(_EXAMPLE))
def compare(
    model: Model,
    candidate: Annotated[
        str, typer.Argument(metavar="CANDIDATE", help="The checkpoint to judge, given as MODEL is.")
    ],
    data: Data = None,
    max_kl: MaxKl = None,
    min_cosine: MinCosine = None,
    max_drop: MaxDrop = None,
    device: Device = "cpu",
    revision: Revision = None,
    as_json: Json = False,
) -> None:
    """Measure how far a checkpoint's outputs are from another's."""
    from ckpt_run.measuring.comparison import compare_checkpoints

    found = compare_checkpoints(
        model, candidate, data, device=device, revision=revision, max_drop=max_drop
    )
    print_measured(found, found.checks(max_kl, min_cosine, max_drop), as_json)


@app.command(epilog=command.examples("ckpt-run sample MODEL --samples 64 -o calib.jsonl"))
def sample(
    model: Model,
    output: Annotated[
        str | None, typer.Option("--output", "-o", metavar="FILE", help="Default: stdout.")
    ] = None,
    samples: Annotated[
        int, typer.Option(metavar="N", help=f"How many rows, up to {rows.MAX_SAMPLES:,}.")
    ] = rows.SAMPLES,
    seq_len: Annotated[
        int | None,
        typer.Option(
            metavar="N",
            help=f"Tokens in a row, up to {rows.MAX_SEQ_LEN:,}. Default: {rows.SEQ_LEN}.",
        ),
    ] = None,
    seed: Annotated[int, typer.Option(metavar="N", help="The same seed gives the same rows.")] = 0,
    device: Device = "cpu",
    revision: Revision = None,
    force: Force = False,
    as_json: Json = False,
) -> None:
    """Have a causal language model write its own calibration rows: chats and plain text."""
    if output is None or output == "-":
        if force:
            raise UsageError("--force replaces a file; name one with -o")
        checkpoint = open_model(model, revision)
        sys.stdout.writelines(rows.sampled_lines(checkpoint, samples, seq_len, seed, device))
        return
    manifest = rows.sample(
        model,
        output,
        samples=samples,
        seq_len=seq_len,
        seed=seed,
        device=device,
        revision=revision,
        force=force,
    )
    console.print_manifest(manifest, {k: manifest.results[k] for k in ("rows", "tokens")}, as_json)


@app.command(epilog=command.examples("ckpt-run merge ADAPTER -o merged"))
def merge(
    adapter: Annotated[
        str, typer.Argument(metavar="ADAPTER", help="Hub id or folder, from peft or mlx-lm.")
    ],
    output: Annotated[
        str, typer.Option("--output", "-o", metavar="DIR", help="The checkpoint to write.")
    ],
    base: Annotated[
        str | None,
        typer.Option(metavar="MODEL", help="The base model, or -. Default: the adapter names it."),
    ] = None,
    dtype: Annotated[
        str | None,
        typer.Option(
            metavar="TYPE",
            help="bfloat16, float16 or float32. Default: the base's, or float32 if that would "
            "round away over 2% of the update.",
        ),
    ] = None,
    max_shard_size: Annotated[
        str, typer.Option(metavar="SIZE", help="The largest weight file.")
    ] = DEFAULT_MAX_SHARD_SIZE,
    revision: Revision = None,
    base_revision: Annotated[
        str | None, typer.Option(metavar="REV", help="Branch, tag or commit of --base.")
    ] = None,
    force: Force = False,
    as_json: Json = False,
) -> None:
    """Merge a LoRA or DoRA adapter into its base model, without loading the model."""
    from ckpt_run.merging import command as merging

    manifest = merging.merge(
        adapter,
        output,
        base=base,
        dtype=dtype,
        max_shard_size=max_shard_size,
        revision=revision,
        base_revision=base_revision,
        force=force,
    )
    console.print_manifest(manifest, manifest.results, as_json)


def main(argv: Sequence[str] | None = None) -> int:
    return command.run(app, "ckpt-run", argv, bar)
