"""The command line: it parses and prints."""

import atexit
import gc
import json
from collections.abc import Iterable, Sequence
from typing import Annotated, Any

import typer
from typer import Argument, Option

from ckpt_run import flags
from coreml_export_llm.options import (
    Backend,
    ComputeUnits,
    ExportOptions,
    Interface,
    Logits,
    Sampling,
    Weights,
)
from manifest_common import Manifest, UsageError
from manifest_common.disk.sizes import format_size
from manifest_common.terminal import command, console

app = typer.Typer(
    **command.app_settings(
        "Export a causal language model to a checked Core ML bundle.",
        "coreml-export-llm export MODEL -o bundle",
    )
)

BundleArgument = Annotated[
    str, Argument(metavar="BUNDLE", help="A bundle folder, or - for a pipe.")
]
BackendOption = Annotated[
    Backend, Option(help="torch simulates Core ML anywhere; coreml is Apple's runtime, on macOS.")
]
UnitsOption = Annotated[
    ComputeUnits,
    Option(
        help="What --backend coreml may run on. "
        "auto is cpu-and-gpu for a package with states, "
        "cpu-and-ne for an anemll bundle, and otherwise all."
    ),
]
SystemOption = Annotated[
    str | None, Option(metavar="TEXT", help="A system message. Needs a chat template.")
]
TemperatureOption = Annotated[
    float | None,
    Option(metavar="X", help="0 is greedy; above it, sample. Default: the model's, else 0."),
]
TopKOption = Annotated[
    int | None, Option(metavar="N", help="Sample from the N likeliest. Default: the model's.")
]
TopPOption = Annotated[
    float | None,
    Option(metavar="X", help="Sample from this much probability, 0 to 1. Default: the model's."),
]
SeedOption = Annotated[int | None, Option(metavar="N", help="The seed for sampling. Default: 0.")]
ZipOption = Annotated[bool, Option("--zip", help="Also write the bundle as <folder>.zip.")]


@app.command(
    epilog=command.examples(
        "coreml-export-llm export HuggingFaceTB/SmolLM2-135M-Instruct -o bundle",
        "coreml-export-llm export MODEL -o bundle --weights int8 --context 4096 --zip",
        "coreml-export-llm export MODEL -o phone --interface anemll --weights int8",
        "coreml-export-llm export MODEL --interface logits --context 128 --dry-run",
    )
)
def export(
    model: flags.Model,
    output: Annotated[
        str | None, Option("-o", "--output", metavar="DIR", help="The bundle folder to write.")
    ] = None,
    interface: Annotated[
        Interface, Option(help="How an app calls the package. anemll is for the Neural Engine.")
    ] = "stateful",
    logits: Annotated[
        Logits,
        Option(
            help="The tokens of a call that get logits. last makes a prefill cheaper, "
            "and needs --interface stateful."
        ),
    ] = "all",
    decompose_attention: Annotated[
        bool,
        Option(
            "--decompose-attention",
            help="Avoid the fused attention op, which is reported to crash on the CPU alone. "
            "logits and anemll always do.",
        ),
    ] = False,
    context: Annotated[
        int | None,
        Option(
            metavar="N",
            help="Most tokens in a text. Default: 2048; 512 for logits, and for anemll, "
            "which needs a multiple of 64; or the model's maximum if that is lower.",
        ),
    ] = None,
    chunks: Annotated[
        int | None,
        Option(
            metavar="N",
            help="For anemll: the files that hold the layers. "
            "Default: the fewest that keep each under 950 MB.",
        ),
    ] = None,
    weights: Annotated[
        Weights | None,
        Option(
            help="How matrices are stored. palette loses least for its size, and needs a "
            "checkpoint from `torchao-ckpt quantize --type palette`. "
            "Default: a quantized checkpoint's own format, else fp16."
        ),
    ] = None,
    embedding_weights: Annotated[
        Weights | None, Option(help="The table and head. Default: as --weights; int8 beside int4.")
    ] = None,
    group_size: Annotated[
        int | None, Option(metavar="N", help="Weights that share an int4 scale. Default: 32.")
    ] = None,
    calib: Annotated[
        str | None,
        Option(metavar="FILE", help="Rows to calibrate int4 and measure activations on."),
    ] = None,
    data: flags.Data = None,
    verify_tokens: Annotated[
        int | None,
        Option(
            metavar="N",
            help="Tokens checked in a row. Default: 256, or past a sliding window; "
            "whole rows of --data.",
        ),
    ] = None,
    max_kl: Annotated[
        float | None,
        Option(
            metavar="X",
            help="Exit with 3 if the mean KL against MODEL is higher. "
            "Default: 0.005, int8 0.05, int4 0.75.",
        ),
    ] = None,
    max_total_kl: flags.MaxTotalKl = None,
    max_bytes: Annotated[
        str | None,
        Option(
            metavar="SIZE",
            help="Fail, before writing weights, if the bundle's folder would be larger, such as "
            "95MB or 1GiB. Every file counts but the compiled copy of the package.",
        ),
    ] = None,
    no_verify: Annotated[bool, Option("--no-verify", help="Skip the check and the total.")] = False,
    backend: BackendOption = "torch",
    compute_units: UnitsOption = "auto",
    zip_: ZipOption = False,
    no_compile: Annotated[
        bool, Option("--no-compile", help="Do not compile, even on a Mac.")
    ] = False,
    name: Annotated[str | None, Option(help="The package's name. Default: the model's.")] = None,
    model_id: Annotated[
        str | None,
        Option(
            metavar="ID",
            help="The Hub id to record, and a local model's base_model in the card. "
            "Default: the lineage's first Hub id, else its folder's name.",
        ),
    ] = None,
    runtime: Annotated[str, Option(help="The value of `runtime` in metadata.json.")] = "coreml",
    revision: flags.Revision = None,
    dry_run: Annotated[
        bool,
        Option(
            "--dry-run",
            help="Print sizes and memory, and write nothing. A Hub model is still downloaded.",
        ),
    ] = False,
    force: flags.Force = False,
    as_json: flags.Json = False,
) -> None:
    """Write a model as a Core ML bundle, and check it against transformers."""
    options = ExportOptions(
        interface=interface,
        logits=logits,
        decompose_attention=decompose_attention,
        context=context,
        chunks=chunks,
        weights=weights,
        embedding_weights=embedding_weights,
        group_size=group_size,
        name=name,
        model_id=model_id,
        runtime=runtime,
        zip=zip_,
        compile=not no_compile,
        verify=not no_verify,
        verify_tokens=verify_tokens,
        max_kl=max_kl,
        max_total_kl=max_total_kl,
        max_bytes=max_bytes,
        backend=backend,
        compute_units=compute_units,
    )
    if dry_run:
        from coreml_export_llm.commands.estimating import estimate

        if calib is not None:
            raise UsageError("--calib has no effect with --dry-run")
        report = estimate(model, options, revision=revision, data=data)
        console.print_report(report, lambda: console.format_table(_rows(vars(report))), as_json)
        return
    if output is None:
        raise UsageError("give the bundle's folder with -o, or pass --dry-run")
    from coreml_export_llm.commands import exporting

    manifest = exporting.export(
        model, output, options, revision=revision, data=data, calib=calib, force=force
    )
    console.print_manifest(manifest, _summary(manifest), as_json)


@app.command(
    epilog=command.examples(
        'coreml-export-llm generate bundle "What is the capital of France?"',
        'coreml-export-llm generate bundle "Once upon a time" --raw --temperature 0.8 --seed 1',
    )
)
def generate(
    bundle: BundleArgument,
    prompt: Annotated[str, Argument(metavar="PROMPT", help="The user's message.")],
    max_new_tokens: Annotated[
        int | None,
        Option(metavar="N", help="Most tokens to write. Default: the model's, else 128."),
    ] = None,
    system: SystemOption = None,
    raw: Annotated[bool, Option("--raw", help="Continue the prompt; no chat template.")] = False,
    temperature: TemperatureOption = None,
    top_k: TopKOption = None,
    top_p: TopPOption = None,
    seed: SeedOption = None,
    backend: BackendOption = "torch",
    compute_units: UnitsOption = "auto",
    as_json: Annotated[bool, Option("--json", help="Print one JSON object at the end.")] = False,
) -> None:
    """Stream a bundle's answer to a prompt."""
    sampling = Sampling(max_new_tokens, temperature, top_k, top_p, seed)
    from coreml_export_llm.commands import generation, terminal

    pieces = generation.generate(
        bundle,
        prompt,
        sampling,
        system=system,
        chat=not raw,
        backend=backend,
        compute_units=compute_units,
    )
    if as_json:
        print(json.dumps({"text": "".join(pieces)}))
        return
    terminal.show(pieces)


@app.command(
    epilog=command.examples(
        'coreml-export-llm chat bundle --system "Answer in one sentence."',
        "coreml-export-llm chat bundle --temperature 0 --json < turns.txt",
    )
)
def chat(
    bundle: Annotated[str, Argument(metavar="BUNDLE", help="A bundle folder.")],
    max_new_tokens: Annotated[
        int | None,
        Option(
            metavar="N",
            help="Most tokens in an answer. Default: the model's, else 512; 128 with no template.",
        ),
    ] = None,
    system: SystemOption = None,
    raw: Annotated[
        bool, Option("--raw", help="No chat template: each line is added to one running text.")
    ] = False,
    temperature: TemperatureOption = None,
    top_k: TopKOption = None,
    top_p: TopPOption = None,
    seed: SeedOption = None,
    backend: BackendOption = "torch",
    compute_units: UnitsOption = "auto",
    as_json: Annotated[
        bool, Option("--json", help="Print each turn as a line of JSON, with its token counts.")
    ] = False,
) -> None:
    """Hold a conversation with a bundle: one message on each line, typed or piped in.

    /reset starts again, and /exit or Ctrl-D ends. At a terminal, Ctrl-C stops an answer.
    """
    sampling = Sampling(max_new_tokens, temperature, top_k, top_p, seed)
    if bundle == "-":
        raise UsageError("chat reads its messages from stdin, so give the bundle's folder, not -")
    from coreml_export_llm.commands import generation, terminal

    conversation = generation.Chat(
        bundle, sampling, system=system, raw=raw, backend=backend, compute_units=compute_units
    )
    terminal.converse(conversation, as_json)


@app.command("compile", epilog=command.examples("coreml-export-llm compile bundle --zip"))
def compile_(
    bundle: BundleArgument,
    zip_: ZipOption = False,
    force: Annotated[
        bool, Option("--force", help="With --zip: replace a zip that export did not write.")
    ] = False,
    as_json: flags.Json = False,
) -> None:
    """Add the compiled .mlmodelc to a bundle. Needs a Mac, but not Xcode."""
    from coreml_export_llm.bundle.compiling import compile_bundle

    console.print_manifest(compile_bundle(bundle, zip=zip_, force=force), as_json=as_json)


def _rows(values: dict[str, Any]) -> Iterable[tuple[str, object]]:
    for key, value in values.items():
        if value is None:
            continue
        if key.endswith("_bytes"):
            key, value = key.removesuffix("_bytes"), format_size(value)
        elif isinstance(value, dict):
            value = ", ".join(f"{count} {kind}" for kind, count in value.items())
        yield key.replace("_", " "), value


def _summary(manifest: Manifest) -> dict[str, object]:
    results, options = manifest.results, manifest.options
    shown = {key: options[key] for key in ("interface", "context", "chunks")}
    shown |= {
        key: results[key] for key in ("minimum_os", "matrices", "package_bytes", "state_bytes")
    }
    summary = dict(_rows(shown))
    if error := results.get("weight_error"):
        summary["rounding error of weights"] = f"{error:.2%}"
    if fidelity := results.get("fidelity"):
        summary["top-1 agreement with the source"] = f"{fidelity['top1']:.1%}"
        if fidelity.get("perplexity"):
            ours, theirs = fidelity["perplexity"], fidelity["reference_perplexity"]
            summary["perplexity"] = f"{ours:.2f} (transformers: {theirs:.2f})"
    if options["zip"]:
        summary["zip"] = f"{manifest.output.path}.zip"
    return summary


def main(argv: Sequence[str] | None = None) -> int:
    # Collecting the frameworks' objects would add a second to the imports, and one to the exit.
    atexit.register(gc.freeze)
    thresholds = gc.get_threshold()
    gc.set_threshold(200_000)
    try:
        return command.run(app, "coreml-export-llm", argv, flags.bar)
    finally:
        gc.set_threshold(*thresholds)
