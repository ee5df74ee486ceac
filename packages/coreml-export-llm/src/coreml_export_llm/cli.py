"""The command line: it parses and prints."""

import json
from collections.abc import Iterable, Sequence
from typing import Annotated, Any

import typer

from ckpt_run.asking.command_line import bar, subcommand
from ckpt_run.asking.common import (
    Backend,
    ComputeUnits,
    Json,
)
from ckpt_run.asking.flags import Flag
from ckpt_run.device_memory import DeviceMemory
from coreml_export_llm.options import Export, Sampling, Zip
from manifest_common import Manifest, UsageError
from manifest_common.disk.sizes import format_size
from manifest_common.terminal import command, console

app = typer.Typer(
    **command.app_settings(
        "Export a causal language model to a checked Core ML bundle.",
        "coreml-export-llm export MODEL -o bundle",
    )
)

Bundle = Annotated[str, Flag("A bundle folder, or - for a pipe.", "BUNDLE", argument=True)]
System = Annotated[str | None, Flag("A system message. Needs a chat template.", "TEXT")]
Think = Annotated[bool, Flag("Turn the chat template's thinking switch on.")]
NoThink = Annotated[bool, Flag("Turn it off. With neither flag, the template decides.")]


@subcommand(
    app,
    "coreml-export-llm export HuggingFaceTB/SmolLM2-135M-Instruct -o bundle",
    "coreml-export-llm export MODEL -o bundle --weights int8 --context 4096 --zip",
    "coreml-export-llm export MODEL -o phone --interface anemll --weights int8",
    "coreml-export-llm export MODEL --interface logits --context 128 --dry-run",
)
def export(
    asked: Export,
    dry_run: Annotated[
        bool, Flag("Print sizes and memory, and write nothing. A Hub model is still downloaded.")
    ] = False,
    as_json: Json = False,
) -> None:
    """Write a model as a Core ML bundle, and check it against transformers."""
    if dry_run:
        from coreml_export_llm.commands.estimating import estimate

        asked.refuse("calib", "samples", because="has no effect with --dry-run")
        report = estimate(asked.model, asked.options, revision=asked.revision, data=asked.data)
        sizes = {key: value for key, value in vars(report).items() if "device" not in key}
        rows = [*_rows(sizes), *report.device_memory.table_rows()]
        console.print_report(report, lambda: console.format_table(rows), as_json)
        return
    output = asked.destination
    from coreml_export_llm.commands import exporting

    manifest = exporting.export(output=output, **asked.without_output())
    console.print_manifest(manifest, _summary(manifest), as_json)


@subcommand(
    app,
    'coreml-export-llm generate bundle "What is the capital of France?"',
    'coreml-export-llm generate bundle "Once upon a time" --raw --temperature 0.8 --seed 1',
)
def generate(
    bundle: Bundle,
    prompt: Annotated[str, Flag("The user's message.", "PROMPT", argument=True)],
    sampling: Sampling,
    system: System = None,
    raw: Annotated[bool, Flag("Continue the prompt; no chat template.")] = False,
    think: Think = False,
    no_think: NoThink = False,
    backend: Backend = "torch",
    compute_units: ComputeUnits = "auto",
    as_json: Annotated[bool, Flag("Print one JSON object at the end.", names=("--json",))] = False,
) -> None:
    """Stream a bundle's answer to a prompt."""
    from coreml_export_llm.commands import generation, terminal

    pieces = generation.generate(
        bundle,
        prompt,
        sampling,
        system=system,
        chat=not raw,
        think=_switch(think, no_think),
        backend=backend,
        compute_units=compute_units,
    )
    if as_json:
        print(json.dumps({"text": "".join(pieces)}))
        return
    terminal.show(pieces)


@subcommand(
    app,
    'coreml-export-llm chat bundle --system "Answer in one sentence."',
    "coreml-export-llm chat bundle --tools tools.json --no-think",
    "coreml-export-llm chat bundle --temperature 0 --json < turns.txt",
)
def chat(
    bundle: Annotated[str, Flag("A bundle folder.", "BUNDLE", argument=True)],
    sampling: Sampling,
    system: System = None,
    raw: Annotated[bool, Flag("No chat template: each line is added to one running text.")] = False,
    tools: Annotated[
        str | None, Flag("A JSON list of the tools that the model may call.", "FILE", role="tools")
    ] = None,
    think: Think = False,
    no_think: NoThink = False,
    backend: Backend = "torch",
    compute_units: ComputeUnits = "auto",
    as_json: Annotated[
        bool,
        Flag(
            "Print each turn as a line of JSON: text, thought, calls and counts.", names=("--json",)
        ),
    ] = False,
) -> None:
    """Hold a conversation with a bundle: one message on each line, typed or piped in.

    /result TEXT answers a tool call, /reset starts again, and /exit or Ctrl-D ends.
    At a terminal, Ctrl-C stops an answer.
    """
    if bundle == "-":
        raise UsageError("chat reads its messages from stdin, so give the bundle's folder, not -")
    from coreml_export_llm.commands import generation, terminal

    conversation = generation.Chat(
        bundle,
        sampling,
        system=system,
        raw=raw,
        tools=tools,
        think=_switch(think, no_think),
        backend=backend,
        compute_units=compute_units,
    )
    terminal.converse(conversation, as_json)


@subcommand(app, "coreml-export-llm compile bundle --zip")
def compile_(
    bundle: Bundle,
    zip: Zip = False,
    force: Annotated[bool, Flag("With --zip: replace a zip that export did not write.")] = False,
    as_json: Json = False,
) -> None:
    """Add the compiled .mlmodelc to a bundle. Needs a Mac, but not Xcode."""
    from coreml_export_llm.bundle.compiling import compile_bundle

    console.print_manifest(compile_bundle(bundle, zip=zip, force=force), as_json=as_json)


def _switch(think: bool, no_think: bool) -> bool | None:
    if think and no_think:
        raise UsageError("give --think or --no-think, not both")
    return think if think or no_think else None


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
    shown |= {key: results[key] for key in ("minimum_os", "matrices", "package_bytes")}
    summary = dict(_rows(shown))
    summary.update(DeviceMemory(**results["device_memory"]).table_rows())
    if error := results.get("weight_error"):
        summary["rounding error of weights"] = f"{error:.2%}"
    if fidelity := results.get("fidelity"):
        summary["top-1 agreement with the source"] = f"{fidelity['top1']:.1%}"
        if fidelity.get("perplexity"):
            ours, theirs = fidelity["perplexity"], fidelity["reference_perplexity"]
            summary["perplexity"] = f"{ours:.2f} (transformers: {theirs:.2f})"
    if options["zip"]:
        summary["zip"] = f"{manifest.output.path}.zip ({format_size(results['zip_bytes'])})"
    return summary


def main(argv: Sequence[str] | None = None) -> int:
    # Collecting the frameworks' objects would add a second to the imports.
    with command.collecting_seldom():
        return command.run(app, "coreml-export-llm", argv, bar)
