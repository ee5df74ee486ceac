"""The command line. It parses and prints; the work is in the library."""

import atexit
import gc
from collections.abc import Sequence
from typing import Annotated

import typer

from ckpt_run.flags import (
    Data,
    Device,
    Force,
    Json,
    MaxKl,
    MaxTotalKl,
    MinCosine,
    MinTotalCosine,
    Model,
    Revision,
    bar,
    print_measured,
)
from ckpt_run.format.errors import UnsupportedTypeError
from ckpt_run.format.schemes import INT8, TYPES
from ckpt_run.model.shards import DEFAULT_MAX_SHARD_SIZE
from ckpt_run.sampling.rows import SAMPLES
from manifest_common import CheckFailed, UsageError
from manifest_common.disk.sizes import format_size, parse_size
from manifest_common.terminal import command, console
from torchao_ckpt.commands import reports
from torchao_ckpt.selection.recipe import Recipe, Skip, summarize_skips

app = typer.Typer(
    **command.app_settings(
        "Quantize safetensors checkpoints to palettes or torchao's types, without loading them.",
        "torchao-ckpt quantize MODEL -o small --type palette --max-bytes 95MB",
    )
)

Quantized = Annotated[
    str, typer.Argument(metavar="QUANTIZED", help="A quantized checkpoint, given as MODEL is.")
]
Dtype = Annotated[
    str | None,
    typer.Option(
        metavar="NAME", help="Convert to bfloat16, float16 or float32. Default: as it is."
    ),
]
ShardSize = Annotated[str, typer.Option(metavar="SIZE", help="Most tensor bytes in one file.")]


@app.command(
    epilog=command.examples(
        "torchao-ckpt quantize MODEL -o small --type palette --max-bytes 95MB",
        "torchao-ckpt quantize HuggingFaceTB/SmolLM2-135M-Instruct -o int8",
        "torchao-ckpt quantize MODEL -o int4 --type int4-weight-only --calib calib.jsonl",
        "torchao-ckpt quantize tts.safetensors --exclude 'speaker_*' --dry-run",
    )
)
def quantize(
    model: Model,
    output: Annotated[
        str | None, typer.Option("--output", "-o", metavar="DIR", help="Folder to write.")
    ] = None,
    quant_type: Annotated[
        str, typer.Option("--type", metavar="TYPE", help=", ".join(t.name for t in TYPES) + ".")
    ] = INT8.name,
    profile: Annotated[
        str,
        typer.Option(metavar="NAME", help="core (attention and MLP in blocks) or all-linear."),
    ] = "core",
    include: Annotated[
        list[str] | None, typer.Option(metavar="GLOB", help="Add these linears. Repeatable.")
    ] = None,
    exclude: Annotated[
        list[str] | None,
        typer.Option(metavar="GLOB", help="Leave these layers out. Repeatable, and wins."),
    ] = None,
    embeddings: Annotated[
        str | None,
        typer.Option(
            metavar="int8",
            help="Also quantize the token table and the head. A tied table is stored once.",
        ),
    ] = None,
    group_size: Annotated[
        int | None,
        typer.Option(metavar="N", help="int4: 32, 64, 128 or 256. Default: up to 128, as fits."),
    ] = None,
    int4_layout: Annotated[
        str, typer.Option(metavar="NAME", help="portable, or tile-packed (CUDA only).")
    ] = "portable",
    bits: Annotated[
        int | None,
        typer.Option(
            metavar="N",
            help="palette: one width for all, in place of --max-bytes: 3 (gpu only), 4, 6 or 8.",
        ),
    ] = None,
    target: Annotated[
        str | None, typer.Option(metavar="NAME", help="palette: gpu (default) or neural-engine.")
    ] = None,
    samples: Annotated[
        int | None,
        typer.Option(
            metavar="N",
            help=f"palette: rows that the model writes; with 0, only --calib is used. "
            f"Default: {SAMPLES}.",
        ),
    ] = None,
    seed: Annotated[
        int | None, typer.Option(metavar="N", help="palette: the seed of those rows. Default: 0.")
    ] = None,
    calib: Annotated[
        str | None,
        typer.Option(metavar="FILE", help="int4, palette: your rows to calibrate on, or -."),
    ] = None,
    eval_data: Annotated[
        str | None,
        typer.Option(
            "--eval",
            "--data",
            metavar="FILE",
            help="Rows to measure the result and the total on, or -. --max-kl and --min-cosine "
            "need them.",
        ),
    ] = None,
    max_kl: MaxKl = None,
    min_cosine: MinCosine = None,
    max_total_kl: MaxTotalKl = None,
    min_total_cosine: MinTotalCosine = None,
    max_error: Annotated[
        float | None,
        typer.Option(
            metavar="X",
            min=0,
            help="Limit on a weight's relative error. Default: 0.1; int4 0.5; palettes 0.75.",
        ),
    ] = None,
    max_bytes: Annotated[
        str | None,
        typer.Option(
            metavar="SIZE",
            help="Such as 95MB. palette: the size to fill, which the exported bundle fits too. "
            "Otherwise, exit with 3 past it.",
        ),
    ] = None,
    no_verify: Annotated[
        bool, typer.Option("--no-verify", help="Do not read the tensors back.")
    ] = False,
    dtype: Dtype = None,
    device: Annotated[
        str | None,
        typer.Option(
            metavar="NAME",
            help="cpu, cuda, cuda:N or mps. Default: cpu; for palettes, a GPU if one works.",
        ),
    ] = None,
    max_shard_size: ShardSize = DEFAULT_MAX_SHARD_SIZE,
    revision: Revision = None,
    dry_run: Annotated[
        bool, typer.Option("--dry-run", help="Print the plan and write nothing. Needs no -o.")
    ] = False,
    force: Force = False,
    as_json: Json = False,
) -> None:
    """Write a quantized checkpoint, and check it."""
    try:
        recipe = Recipe(
            quant_type,
            profile,
            include or (),
            exclude or (),
            embeddings,
            group_size,
            int4_layout,
            bits,
            target,
            samples,
            seed,
        )
    except UnsupportedTypeError as error:
        raise UsageError(str(error)) from error
    from torchao_ckpt.commands.preparing import plan_quantization, require_consistent
    from torchao_ckpt.commands.quantizing import quantize_checkpoint

    if dry_run:
        budget = None if max_bytes is None else parse_size(max_bytes)
        require_consistent(
            recipe, calib, eval_data, (max_kl, min_cosine), max_error, not no_verify, max_bytes
        )
        plan = plan_quantization(
            model,
            recipe,
            max_total_kl=max_total_kl,
            min_total_cosine=min_total_cosine,
            max_bytes=max_bytes,
            dtype=dtype,
            max_shard_size=max_shard_size,
            calib=calib,
            eval_data=eval_data,
            device=device,
            revision=revision,
        )
        summary = plan.summary() | {"quantized": list(plan.quantized), "needs": vars(plan.needs)}
        console.print_report(summary, lambda: reports.plan(summary), as_json)
        if budget is not None and plan.bytes > budget:
            raise CheckFailed(f"check failed: the weights alone would take {plan.bytes:,} bytes")
        return
    if output is None:
        raise UsageError("give the folder to write with -o, or use --dry-run")
    manifest = quantize_checkpoint(
        model,
        output,
        recipe,
        calib=calib,
        eval_data=eval_data,
        max_kl=max_kl,
        min_cosine=min_cosine,
        max_total_kl=max_total_kl,
        min_total_cosine=min_total_cosine,
        max_error=max_error,
        max_bytes=max_bytes,
        verify=not no_verify,
        dtype=dtype,
        device=device,
        max_shard_size=max_shard_size,
        revision=revision,
        force=force,
    )
    for line in summarize_skips([Skip(**skip) for skip in manifest.results["skipped"]]):
        console.note(line)
    console.print_manifest(manifest, reports.quantized(manifest.results), as_json)


@app.command(
    epilog=command.examples("torchao-ckpt inspect int8", "torchao-ckpt inspect int8 --tensors")
)
def inspect(
    model: Model,
    tensors: Annotated[bool, typer.Option("--tensors", help="List every tensor.")] = False,
    revision: Revision = None,
    as_json: Json = False,
) -> None:
    """Describe a checkpoint from its headers."""
    from torchao_ckpt.commands.inspection import inspect_checkpoint

    found = inspect_checkpoint(model, revision=revision)
    data = found.to_dict(tensors)
    console.print_report(data, lambda: reports.inspection(found, tensors), as_json)


@app.command(
    epilog=command.examples("torchao-ckpt compare MODEL int8 --data eval.jsonl --max-kl 0.01")
)
def compare(
    model: Model,
    quantized: Quantized,
    data: Data = None,
    max_kl: MaxKl = None,
    min_cosine: MinCosine = None,
    device: Device = "cpu",
    revision: Revision = None,
    as_json: Json = False,
) -> None:
    """Measure KL, top-1 agreement and perplexity against the source."""
    from ckpt_run.measuring.comparison import compare_checkpoints

    fidelity = compare_checkpoints(model, quantized, data, device=device, revision=revision)
    print_measured(fidelity, fidelity.checks(max_kl, min_cosine), as_json)


@app.command(epilog=command.examples("torchao-ckpt dequantize int4 -o plain --dtype float32"))
def dequantize(
    quantized: Quantized,
    output: Annotated[str, typer.Option("--output", "-o", metavar="DIR", help="Folder to write.")],
    dtype: Dtype = None,
    max_shard_size: ShardSize = DEFAULT_MAX_SHARD_SIZE,
    revision: Revision = None,
    force: Force = False,
    as_json: Json = False,
) -> None:
    """Write a quantized checkpoint's values as a plain checkpoint."""
    from torchao_ckpt.commands.dequantizing import dequantize_checkpoint

    manifest = dequantize_checkpoint(
        quantized,
        output,
        dtype=dtype,
        max_shard_size=max_shard_size,
        revision=revision,
        force=force,
    )
    console.print_manifest(manifest, {"weights": format_size(manifest.results["bytes"])}, as_json)


def main(argv: Sequence[str] | None = None) -> int:
    # Collecting the frameworks' objects would add most of a second to every exit.
    atexit.register(gc.freeze)
    return command.run(app, "torchao-ckpt", argv, bar)
