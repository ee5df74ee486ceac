"""The command line. It parses and prints; the work is in the library."""

from collections.abc import Sequence
from typing import Annotated

import typer

from ckpt_run.asking.command_line import bar, require_passed, subcommand
from ckpt_run.asking.common import (
    Data,
    Device,
    Json,
    MaxKl,
    MinCosine,
    Model,
    Revision,
)
from ckpt_run.asking.flags import Flag
from manifest_common import CheckFailed
from manifest_common.disk.sizes import format_size
from manifest_common.terminal import command, console
from torchao_ckpt.commands import reports
from torchao_ckpt.commands.options import Dequantize, Quantize, Quantized
from torchao_ckpt.selection.recipe import Skip, summarize_skips

app = typer.Typer(
    **command.app_settings(
        "Quantize safetensors checkpoints to a size or to torchao's types, without loading them.",
        "torchao-ckpt quantize MODEL -o small --type blockwise --max-bytes 95MB",
    )
)


@subcommand(
    app,
    "torchao-ckpt quantize MODEL -o small --type blockwise --max-bytes 95MB",
    "torchao-ckpt quantize MODEL -o download --type int8-coarse --max-download 73MB",
    "torchao-ckpt quantize HuggingFaceTB/SmolLM2-135M-Instruct -o int8",
    "torchao-ckpt quantize MODEL -o int4 --type int4-weight-only --calib calib.jsonl",
    "torchao-ckpt quantize tts.safetensors --exclude 'speaker_*' --dry-run",
)
def quantize(
    asked: Quantize,
    dry_run: Annotated[bool, Flag("Print the plan and write nothing. Needs no -o.")] = False,
    as_json: Json = False,
) -> None:
    """Write a quantized checkpoint, and check it."""
    from torchao_ckpt.commands.preparing import plan_quantization
    from torchao_ckpt.commands.quantizing import quantize_checkpoint

    if dry_run:
        plan = plan_quantization(**asked.without_output())
        summary = plan.summary() | {"quantized": list(plan.quantized), "needs": vars(plan.needs)}
        console.print_report(summary, lambda: reports.plan(summary), as_json)
        if asked.byte_limit is not None and plan.bytes > asked.byte_limit:
            raise CheckFailed(f"check failed: the weights alone would take {plan.bytes:,} bytes")
        return
    manifest = quantize_checkpoint(**vars(asked))
    for line in summarize_skips([Skip(**skip) for skip in manifest.results["skipped"]]):
        console.note(line)
    console.print_manifest(manifest, reports.quantized(manifest.results), as_json)


@subcommand(app, "torchao-ckpt inspect int8", "torchao-ckpt inspect int8 --tensors")
def inspect(
    model: Model,
    tensors: Annotated[bool, Flag("List every tensor.")] = False,
    revision: Revision = None,
    as_json: Json = False,
) -> None:
    """Describe a checkpoint from its headers."""
    from torchao_ckpt.commands.inspection import inspect_checkpoint

    found = inspect_checkpoint(model, revision=revision)
    data = found.to_dict(tensors)
    console.print_report(data, lambda: reports.inspection(found, tensors), as_json)


@subcommand(app, "torchao-ckpt compare MODEL int8 --data eval.jsonl --max-kl 0.01")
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
    table = console.format_table(fidelity.table_rows())
    console.print_report(fidelity.to_dict(), lambda: table, as_json)
    require_passed(fidelity.checks(max_kl, min_cosine))


@subcommand(app, "torchao-ckpt dequantize int4 -o plain --dtype float32")
def dequantize(asked: Dequantize, as_json: Json = False) -> None:
    """Write a quantized checkpoint's values as a plain checkpoint."""
    from torchao_ckpt.commands.dequantizing import dequantize_checkpoint

    manifest = dequantize_checkpoint(**vars(asked))
    console.print_manifest(manifest, {"weights": format_size(manifest.results["bytes"])}, as_json)


def main(argv: Sequence[str] | None = None) -> int:
    return command.run(app, "torchao-ckpt", argv, bar)
