"""The command line."""

from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any

import typer

from ckpt_run.flags import Device, Force, Json, MaxTotalKl, MinTotalCosine, Model, Revision, bar
from coreml_w8a8.encoders.conversion_plan import Task, parse_lengths
from coreml_w8a8.policy import Activations, Embeddings, Metric, Policy, Recipe, Use
from manifest_common import UsageError
from manifest_common.disk.sizes import format_size, parse_size
from manifest_common.terminal import command, console

app = typer.Typer(
    **command.app_settings(
        "Quantize Core ML weights and activations to 8 bits on any OS, and check the result.",
        "coreml-w8a8 quantize fp16.mlpackage --calib calib.jsonl -o w8a8.mlpackage",
    )
)

NoVerify = Annotated[bool, typer.Option("--no-verify", help="Do not measure the saved result.")]
MaxKl = Annotated[
    float | None,
    typer.Option(
        metavar="X", help="Limit on the mean KL of logits. Default: 0.02; 0.001 in convert."
    ),
]
MinCosine = Annotated[
    float | None,
    typer.Option(
        metavar="X",
        help="Limit on the mean cosine of other outputs, and of single scores. "
        "Default: 0.997; 0.9995 in convert.",
    ),
]


@app.command(
    epilog=command.examples(
        "coreml-w8a8 convert sentence-transformers/all-MiniLM-L6-v2 --seq-len 64 -o fp16.mlpackage",
        "coreml-w8a8 convert dslim/bert-base-NER --seq-len 32,64,128 -o ner",
    )
)
def convert(
    model: Model,
    output: Annotated[
        Path,
        typer.Option(
            "-o",
            "--output",
            metavar="OUT",
            help="A folder for a bundle: the package with its tokenizer, labels, prompts and "
            "Swift. Or X.mlpackage, for the package alone.",
        ),
    ],
    task: Annotated[
        Task | None,
        typer.Option(help="Default: what the model's head is for. embed drops any head."),
    ] = None,
    seq_len: Annotated[
        str | None,
        typer.Option(
            metavar="N[,N...]",
            help="The input length in tokens, which every call pays for. Several share their "
            "weights, and need iOS 18. Default: the model's saved one up to 2,048, or 512.",
        ),
    ] = None,
    revision: Revision = None,
    data: Annotated[
        str | None,
        typer.Option(
            metavar="FILE", help="Token rows to verify on (- for a pipe). Default: built in."
        ),
    ] = None,
    calib: Annotated[
        str | None,
        typer.Option(
            metavar="FILE",
            help="Rows that show how much room activations need in float16, as --data does too.",
        ),
    ] = None,
    max_kl: MaxKl = None,
    min_cosine: MinCosine = None,
    max_total_kl: MaxTotalKl = None,
    min_total_cosine: MinTotalCosine = None,
    no_verify: NoVerify = False,
    force: Force = False,
    as_json: Json = False,
) -> None:
    """Convert a text encoder or embedder to a float16 package or bundle."""
    from coreml_w8a8.commands import converting

    manifest = converting.convert(
        model,
        output,
        task=task,
        seq_len=seq_len,
        revision=revision,
        data=data,
        calib=calib,
        max_kl=max_kl,
        min_cosine=min_cosine,
        max_total_kl=max_total_kl,
        min_total_cosine=min_total_cosine,
        verify=not no_verify,
        force=force,
    )
    lengths = " or ".join(map(str, parse_lengths(manifest.options["seq_len"])))
    summary = {
        "task": manifest.options["task"],
        "inputs": f"{', '.join(manifest.results['inputs'])} [1, {lengths}]",
        "output": ", ".join(manifest.results["outputs"]),
        "needs": manifest.results["minimum_os"],
    }
    if prompts := manifest.results["prompts"]:
        summary["prompts"] = ", ".join(prompts)
    if prompt := manifest.results["prompt"]:
        summary["before each text"] = repr(prompt)
    if manifest.results["lower_case"]:
        summary["text"] = "must be lowercased"
    console.print_manifest(manifest, summary, as_json)


@app.command(
    epilog=command.examples(
        "coreml-w8a8 quantize fp16.mlpackage --calib rows.jsonl -o w8.mlpackage --max-bytes 25MiB",
        "coreml-w8a8 quantize bundle --calib rows.jsonl -o bundle-w8a8 --report report.html",
        "coreml-w8a8 quantize resnet.mlpackage --calib photos/ -o resnet-w8a8.mlpackage",
    )
)
def quantize(
    package: Annotated[
        str, typer.Argument(metavar="PKG", help="A float16 .mlpackage or bundle, or - for a pipe.")
    ],
    output: Annotated[
        Path | None,
        typer.Option(
            "-o",
            "--output",
            metavar="OUT",
            help="The .mlpackage to write, or the folder if PKG is a bundle.",
        ),
    ] = None,
    calib: Annotated[
        str | None,
        typer.Option(
            metavar="FILE",
            help="Token rows (- for a pipe), an .npz, JSON Lines of named inputs, or images. "
            "Default for a language model: its own rows.",
        ),
    ] = None,
    evaluation: Annotated[
        str | None,
        typer.Option(
            "--eval",
            "--data",
            metavar="FILE",
            help="Data to verify on. Default: a fifth of --calib, at most 256 samples.",
        ),
    ] = None,
    recipe: Annotated[
        Recipe,
        typer.Option(
            help="smooth searches each layer; minmax and coremltools are baselines; "
            "weights-only needs no data."
        ),
    ] = Policy.recipe,
    activations: Annotated[
        Activations, typer.Option(help="Asymmetric uint8, or symmetric int8.")
    ] = Policy.activations,
    embeddings: Annotated[
        Embeddings,
        typer.Option(help="One uint8 grid per table, one int8 grid per row, or by measured error."),
    ] = Policy.embeddings,
    rotation: Annotated[
        Use, typer.Option(help="auto rotates a spiky input in float16 so that it can stay 8-bit.")
    ] = Policy.rotation,
    output_pairs: Annotated[
        Use, typer.Option(help="auto also quantizes layers' outputs, as far as the limit allows.")
    ] = Policy.output_pairs,
    skip: Annotated[
        list[str] | None,
        typer.Option(
            metavar="PATTERN",
            help="Leave matching ops in float16: a shell pattern over an op's whole name or "
            "type, such as '*down_proj'. Repeatable.",
        ),
    ] = None,
    metric: Annotated[
        Metric,
        typer.Option(help="How outputs are compared. auto: KL for logits, cosine for others."),
    ] = Policy.metric,
    max_kl: MaxKl = None,
    min_cosine: MinCosine = None,
    max_total_kl: MaxTotalKl = None,
    min_total_cosine: MinTotalCosine = None,
    min_int8_share: Annotated[
        float, typer.Option(metavar="X", help="Fraction of multiply-adds that must stay int8.")
    ] = Policy.min_int8_share,
    max_bytes: Annotated[
        str | None, typer.Option(metavar="SIZE", help="Budget for the whole output, such as 25MiB.")
    ] = None,
    report: Annotated[
        Path | None, typer.Option(metavar="FILE.html", help="Also write a page of charts.")
    ] = None,
    function: Annotated[
        str | None,
        typer.Option(
            metavar="NAME",
            help="The function of a multifunction package to calibrate and check. "
            "The others get int8 weights alone.",
        ),
    ] = None,
    seed: Annotated[
        int, typer.Option(metavar="N", help="Picks the held-out, probe and trial samples.")
    ] = 0,
    device: Device = "cpu",
    dry_run: Annotated[
        bool,
        typer.Option(
            "--dry-run",
            help="Print the plan and the least size. Reads no data and writes nothing.",
        ),
    ] = False,
    no_verify: NoVerify = False,
    force: Force = False,
    as_json: Json = False,
) -> None:
    """Quantize a float16 package or bundle to W8A8."""
    from coreml_w8a8.commands import quantizing

    policy = Policy(
        recipe=recipe,
        activations=activations,
        embeddings=embeddings,
        skip=tuple(skip or ()),
        metric=metric,
        max_kl=max_kl,
        min_cosine=min_cosine,
        min_int8_share=min_int8_share,
        max_bytes=None if max_bytes is None else parse_size(max_bytes),
        seed=seed,
        output_pairs=output_pairs,
        rotation=rotation,
    )
    if dry_run:
        plan = quantizing.preview(package, policy, function=function)
        console.print_report(plan, lambda: _readable_plan(plan), as_json)
        return
    if output is None:
        raise UsageError("give -o with the path to write, or --dry-run to see the plan")
    manifest = quantizing.quantize(
        package,
        output,
        calib,
        policy,
        evaluation=evaluation,
        report=report,
        function=function,
        device=device,
        max_total_kl=max_total_kl,
        min_total_cosine=min_total_cosine,
        verify=not no_verify,
        force=force,
    )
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
