"""The command line. It parses and prints; the work is in the library."""

import sys
from collections.abc import Sequence
from typing import Annotated

import typer

from ckpt_run.asking.command_line import bar, passing_on, require_passed, subcommand
from ckpt_run.asking.common import (
    Device,
    Json,
    MaxDrop,
    MaxKl,
    MinCosine,
    Model,
    PassagePrompt,
    QueryPrompt,
    Revision,
    SampleLimit,
)
from ckpt_run.asking.flags import Flag
from ckpt_run.options import Merge, Sample
from manifest_common.disk.files import StrPath
from manifest_common.errors import require_extra
from manifest_common.terminal import command, console

_EXAMPLE = "ckpt-run compare MODEL int4 --data eval.jsonl --max-kl 0.1"
app = typer.Typer(
    **command.app_settings("Run a checkpoint, measure it, or merge an adapter.", _EXAMPLE)
)


@subcommand(app, _EXAMPLE)
def compare(
    model: Model,
    candidate: Annotated[
        str, Flag("The checkpoint to judge, given as MODEL is.", "CANDIDATE", argument=True)
    ],
    data: Annotated[
        StrPath | None,
        Flag(
            "Rows to measure on, or -. Or queries with their passages, a BEIR folder, or `tokens` "
            "with `ner_tags`. Default: built-in text.",
            "FILE",
            role="evaluation",
        ),
    ] = None,
    max_kl: MaxKl = None,
    min_cosine: MinCosine = None,
    max_drop: MaxDrop = None,
    samples: SampleLimit = None,
    query_prompt: QueryPrompt = None,
    passage_prompt: PassagePrompt = None,
    device: Device = "cpu",
    revision: Revision = None,
    as_json: Json = False,
) -> None:
    """Measure how far a checkpoint's outputs are from another's."""
    from ckpt_run.measuring.comparison import compare_checkpoints

    found = compare_checkpoints(
        model,
        candidate,
        data,
        device=device,
        revision=revision,
        max_drop=max_drop,
        samples=samples,
        query_prompt=query_prompt,
        passage_prompt=passage_prompt,
    )
    console.print_report(found.to_dict(), lambda: console.format_table(found.table_rows()), as_json)
    require_passed(found.checks(max_kl, min_cosine, max_drop))


@subcommand(app, "ckpt-run sample MODEL --samples 64 -o calib.jsonl")
def sample(asked: Sample, as_json: Json = False) -> None:
    """Have a causal language model write its own calibration rows: chats and plain text."""
    from ckpt_run.model.opening import open_model
    from ckpt_run.sampling import own_rows, rows

    if asked.output in (None, "-"):
        asked.refuse("force", because="replaces a file; name one with -o")
        checkpoint = open_model(asked.model, asked.revision)
        own = own_rows.plan_rows(checkpoint, asked.samples, asked.seq_len, asked.seed)
        sys.stdout.writelines(own.lines(asked.device))
        return
    manifest = rows.sample(**vars(asked))
    console.print_manifest(manifest, {k: manifest.results[k] for k in ("rows", "tokens")}, as_json)


@subcommand(app, "ckpt-run merge ADAPTER -o merged")
def merge(asked: Merge, as_json: Json = False) -> None:
    """Merge a LoRA or DoRA adapter into its base model, without loading the model."""
    from ckpt_run.merging import command as merging

    manifest = merging.merge(**vars(asked))
    console.print_manifest(manifest, manifest.results, as_json)


@passing_on(
    app, "lm-eval", "ckpt-run lm-eval --model checkpoint --model_args pretrained=int4 --tasks piqa"
)
def lm_eval(arguments: list[str]) -> None:
    """Run lm-eval with its own arguments, and with `--model checkpoint` for quantized ones."""
    require_extra("ckpt-run", "lm-eval", "lm-eval", "lm_eval", "torch", "transformers")
    from ckpt_run.harness import run_harness

    run_harness(arguments)


def main(argv: Sequence[str] | None = None) -> int:
    return command.run(app, "ckpt-run", argv, bar)
