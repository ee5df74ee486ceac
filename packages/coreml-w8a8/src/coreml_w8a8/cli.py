"""The command line."""

from collections.abc import Sequence
from typing import Annotated, Any

import typer

from ckpt_run.asking.command_line import bar, subcommand
from ckpt_run.asking.common import (
    Json,
)
from ckpt_run.asking.flags import Flag
from coreml_w8a8.commands.options import Convert, Quantize
from coreml_w8a8.encoders.conversion_plan import parse_lengths
from manifest_common.disk.sizes import format_size
from manifest_common.terminal import command, console

app = typer.Typer(
    **command.app_settings(
        "Quantize Core ML weights and activations to 8 bits on any OS, and check the result.",
        "coreml-w8a8 quantize fp16.mlpackage --calib calib.jsonl -o w8a8.mlpackage",
    )
)


@subcommand(
    app,
    "coreml-w8a8 convert sentence-transformers/all-MiniLM-L6-v2 --seq-len 64 -o fp16.mlpackage",
    "coreml-w8a8 convert dslim/bert-base-NER --seq-len 32,64,128 -o ner",
)
def convert(asked: Convert, as_json: Json = False) -> None:
    """Convert a text encoder or embedder to a package or bundle, float16 or quantized."""
    from coreml_w8a8.commands import converting

    manifest = converting.convert(**vars(asked))
    lengths = " or ".join(map(str, parse_lengths(manifest.options["seq_len"])))
    summary = {
        "task": manifest.options["task"],
        "inputs": f"{', '.join(manifest.results['inputs'])} [1, {lengths}]",
        "output": ", ".join(manifest.results["outputs"]),
        "weights": manifest.results["weights"],
        "needs": manifest.results["minimum_os"],
    }
    if target := manifest.options["target"]:
        summary["target"] = target
    if prompts := manifest.results["prompts"]:
        summary["prompts"] = ", ".join(prompts)
    if prompt := manifest.results["prompt"]:
        summary["before each text"] = repr(prompt)
    if manifest.results["lower_case"]:
        summary["text"] = "must be lowercased"
    console.print_manifest(manifest, summary, as_json)


@subcommand(
    app,
    "coreml-w8a8 quantize fp16.mlpackage --calib rows.jsonl -o w8.mlpackage --max-bytes 25MiB",
    "coreml-w8a8 quantize bundle --calib rows.jsonl -o bundle-w8a8 --report report.html",
    "coreml-w8a8 quantize resnet.mlpackage --calib photos/ -o resnet-w8a8.mlpackage",
)
def quantize(
    asked: Quantize,
    dry_run: Annotated[
        bool, Flag("Print the plan and the least size. Reads no data and writes nothing.")
    ] = False,
    as_json: Json = False,
) -> None:
    """Quantize a float16 package or bundle to W8A8."""
    from coreml_w8a8.commands import quantizing

    if dry_run:
        plan = quantizing.preview(asked.package, asked.policy, function=asked.function)
        console.print_report(plan, lambda: _readable_plan(plan), as_json)
        return
    manifest = quantizing.quantize(**vars(asked))
    from coreml_w8a8.report.results import summarize_pairs

    results = manifest.results
    size = results["size"]
    summary = {
        "size": f"{size['package_bytes'] / size['source_package_bytes']:.1%} of the source package",
        **summarize_pairs(results),
    }
    if "top1" in results.get("fidelity", {}):
        summary["top-1 agreement"] = f"{results['fidelity']['top1']:.1%}"
    console.print_manifest(manifest, summary, as_json)


def _readable_plan(plan: dict[str, Any]) -> str:
    rows = [
        ("recipe", plan["recipe"]),
        ("8-bit tensors", f"{plan['int8_weights']} weights, {plan['int8_inputs']} inputs"),
        ("int8 share", f"at most {plan['int8_share_at_most']:.1%}"),
        ("size", f"at least {format_size(plan['bytes_at_least'])}"),
    ]
    rows += [(f"float16 {k['what']}", f"{k['name']}: {k['reason']}") for k in plan["float16"]]
    return console.format_table(rows)


def main(argv: Sequence[str] | None = None) -> int:
    return command.run(app, "coreml-w8a8", argv, bar)
