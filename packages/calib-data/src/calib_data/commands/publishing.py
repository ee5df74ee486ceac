"""Write a calibration set, its holdout and their manifests."""

import os
from contextlib import ExitStack
from dataclasses import replace
from typing import Any

from calib_data.commands.preparing import Job
from calib_data.options import Build, Data, Options, as_sources
from calib_data.rows import writers
from calib_data.rows.calibration_set import CalibrationSet
from ckpt_run.asking.recording import recorded_command
from manifest_common import Manifest, Output, UsageError
from manifest_common.artifacts.rows import KIND
from manifest_common.disk.files import StrPath
from manifest_common.model.layout import CONFIG, TOKENIZER_FILES
from manifest_common.terminal import console


def build(
    data: Data,
    tokenizer: StrPath,
    output: StrPath,
    *,
    revision: str | None = None,
    holdout_output: StrPath | None = None,
    force: bool = False,
    **options: Any,
) -> Manifest:
    """Write a calibration set to a `.jsonl`, `.npz` or `.txt` file. See `prepare` for the rest."""
    asked = Build(
        as_sources(data),
        tokenizer,
        output,
        Options(**options),
        holdout_output=holdout_output,
        revision=revision,
        force=force,
    )
    _, manifest = run_build(asked)
    assert manifest is not None
    return manifest


def run_build(asked: Build) -> tuple[CalibrationSet, Manifest | None]:
    """Write the files that are named. Without an output, the caller streams the rows."""
    options, force = asked.options, asked.force
    output, holdout_output = asked.output, asked.holdout_output
    if bool(options.holdout) != (holdout_output is not None):
        raise UsageError("--holdout N and --holdout-output FILE go together")
    paths = {"holdout": holdout_output, "calibration": output}
    targets = {part: path for part, path in paths.items() if path is not None}
    writer_of = {part: writers.writer_for(path) for part, path in targets.items()}
    if len({os.path.realpath(path).casefold() for path in targets.values()}) < len(targets):
        raise UsageError("--holdout-output and --output name the same file")
    if force and not targets:
        raise UsageError("--force needs -o FILE: rows on stdout replace nothing")
    kinds = set(writer_of.values())
    if output is None:
        kinds.add(writers.write_jsonl)
    if options.search and kinds != {writers.write_jsonl}:
        raise UsageError("--search needs a .jsonl output, which holds the text")
    if options.pad and kinds == {writers.write_text}:
        raise UsageError("--pad does nothing to a .txt output")
    if options.padding_side and not options.pad and writers.write_npz not in kinds:
        raise UsageError("--padding-side needs --pad, or an .npz output")

    job = Job(asked.weighted_sources(), asked.tokenizer, asked.revision, options)
    model = job.tokenizer.source
    protected = [
        *(path for source in job.sources for path in source.paths),
        *options.exclude,
        options.chat_template,
        *(model.folder / name for name in model.side_files((CONFIG, *TOKENIZER_FILES))),
    ]
    with ExitStack() as stack:
        outputs = {
            part: stack.enter_context(Output(path, KIND, force=force, inputs=protected))
            for part, path in targets.items()
        }
        rows = job.run()
        sets = {"calibration": rows, "holdout": rows.holdout or rows}
        # Both are written before either is published, so a failure cannot leave an unmatched pair.
        for part, out in outputs.items():
            with out.staging.open("wb") as file:
                writer_of[part](sets[part], file)
        described = job.describe_inputs() if outputs else []
        command = recorded_command(replace(asked, weights=job.weights), described)
        manifests = {
            part: out.publish(
                "calib-data",
                inputs=described,
                command=command,
                options=options.for_manifest(),
                libraries=job.libraries,
                results={"part": part, **_results(sets[part], writer_of[part])},
            )
            for part, out in outputs.items()
        }
    if rows.holdout:
        console.note(f"held out {len(rows.holdout):,} rows in {holdout_output}")
    return rows, manifests.get("calibration")


def _results(rows: CalibrationSet, writer: writers.Writer) -> dict[str, Any]:
    if writer is not writers.write_npz:
        return rows.results
    return rows.results | {"tokens": rows.results["tokens"] | {"padded": len(rows) * rows.seq_len}}
