"""`vocab`: keep the tokens that the user's text needs."""

from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

from ckpt_prune.copying.passes import Reader
from ckpt_prune.cuts.cut_plan import Copy
from ckpt_prune.layer_lists import runs
from ckpt_prune.options import Vocab
from ckpt_prune.vocabulary.checking import check_tokenizer, spell_held_out
from ckpt_prune.vocabulary.vocab_plan import VocabPlan, plan_vocabulary
from ckpt_run.asking.flags import takes
from ckpt_run.format.shard_writer import write_in_order
from ckpt_run.measuring import held_out
from ckpt_run.measuring.lineage import open_original
from ckpt_run.measuring.vocabulary import cut_step, find_cut
from ckpt_run.model.opening import open_headers
from ckpt_run.model.shards import copy_files
from ckpt_run.resources import Needs
from ckpt_run.step import Step
from ckpt_run.tokenizer.loading import ModelTokenizer
from manifest_common import Checkpoint, open_checkpoint
from manifest_common.artifacts.output import Output
from manifest_common.artifacts.rows import read_rows
from manifest_common.disk.files import write_json
from manifest_common.disk.hashing import Digest
from manifest_common.disk.sizes import parse_size
from manifest_common.errors import ToolError
from manifest_common.manifest import Input, Manifest
from manifest_common.model.source import ModelSource
from manifest_common.terminal import console


@takes(Vocab)
def vocab(asked: Vocab) -> Manifest:
    """Write `model` with only the tokens that the rows in `keep` need, and return its manifest.

    It runs the model, for the total, only if it is given a limit.
    """
    max_tokens, shard_bytes = asked.max_tokens, parse_size(str(asked.max_shard_size))
    files = [read_rows(spec) for spec in asked.kept_rows]
    headers = open_headers(asked.model, asked.revision)
    inputs = [*headers.files, *(rows.path for rows in files)]
    with (
        Step(asked, headers, reads=inputs) as step,
        _held_out_file(step.path, asked.force, inputs) as beside,
    ):
        step.other_inputs += [rows.source for rows in files]
        plan = plan_vocabulary(headers, files, max_tokens, shard_bytes)
        Needs(sum(tensor.nbytes for tensor in plan.tensors)).require(step.path)
        checkpoint = step.read_checkpoint()
        original = step.find_original() if asked.limits.named else None
        digests = _write(plan, Reader(checkpoint), step.staging)

        written, source = ModelTokenizer(ModelSource(step.staging)), step.source
        step.checks += check_tokenizer(plan, written, files)
        theirs, ours = plan.survey.held_out, list(spell_held_out(plan, written))
        respelled = (held_out.spelled(row, written.backend) for row in ours)
        pairs = zip(_as_original(plan, source), respelled, strict=True)
        file = held_out.write_pairs(beside.staging, pairs)
        step.results |= _results(plan, checkpoint, written)
        step.results[held_out.KEY] = {
            "sha256": file.sha256,
            "rows": len(ours),
            "tokens_before": sum(len(row.input_ids) for row in theirs),
            "tokens_after": sum(len(row.input_ids) for row in ours),
        }
        step.libraries.add("tokenizers")
        if original and step.passed:
            cut = find_cut(original, Input("model", step.staging), file)
            step.expect_total(asked.device, cut=cut)
            step.measure_total(open_checkpoint(step.staging))
        manifest = step.finish({"max_tokens": max_tokens, "max_shard_size": shard_bytes}, digests)
        beside.commit()
    _advise(plan, max_tokens)
    if not asked.limits.named:
        console.note("no model was run; `ckpt-run compare`, or the next step, measures the total")
    return manifest


def _held_out_file(folder: Path, force: bool, inputs: Iterable[Path | None]) -> Output:
    """One that an earlier cut left behind is of no use without its folder, so it gives way."""
    path = held_out.path_beside(folder)
    return Output(
        path, "held-out rows", force=force or held_out.is_held_out_file(path), inputs=inputs
    )


def _write(plan: VocabPlan, reader: Reader, folder: Path) -> dict[str, Digest]:
    checkpoint = reader.checkpoint
    copy_files(checkpoint.source, plan.copied, folder)
    for name, config in plan.configs.items():
        (folder / name).parent.mkdir(exist_ok=True)
        write_json(folder / name, config)
    for name, data in plan.files.items():
        (folder / name).write_bytes(data)

    def contents(tensor: Copy) -> Iterable[memoryview]:
        if tensor.name in plan.tables:
            kept = runs(plan.rows[: tensor.shape[0]])
            return reader.slices(tensor.source, 0, tensor.source.shape[0], kept)
        return reader.chunks(tensor.source)

    metadata = {"format": "pt"} | checkpoint.metadata
    return write_in_order(folder, plan.shards, metadata, contents)


def _as_original(plan: VocabPlan, source: Input) -> list[held_out.Spelled]:
    """The held-out rows as the first model of the lineage spells them."""
    with suppress(ToolError):  # with no original there is no total, and its spelling is moot
        if cut_step(source) and (earlier := find_cut(open_original(source, None), source)):
            rows = (earlier.for_original(row, own_tokenizer=True) for row in plan.survey.held_out)
            return [held_out.spelled(row, earlier.original.backend) for row in rows]
    return [held_out.spelled(row, plan.tokenizer.backend) for row in plan.survey.held_out]


def _results(plan: VocabPlan, checkpoint: Checkpoint, written: ModelTokenizer) -> dict[str, Any]:
    used = plan.survey.whole.tokens
    return {
        "tokenizer": {"kind": plan.kind, "fingerprint": written.fingerprint},
        "tokens_before": plan.tokenizer.vocab_size,
        "tokens_after": len(plan.numbers),
        "tokens_required": plan.choice.required,
        "tokens_needed": plan.choice.needed,
        "coverage": round(sum(n for i, n in used.items() if i in plan.numbers) / used.total(), 6),
        "scripts": plan.choice.scripts,
        "bytes_before": sum(tensor.nbytes for tensor in checkpoint.tensors.values()),
        "bytes_after": sum(tensor.nbytes for tensor in plan.tensors),
        "tables": sorted(plan.tables),
        "left_out": plan.left_out,
    }


def _advise(plan: VocabPlan, max_tokens: int | None) -> None:
    if len(plan.numbers) == plan.tokenizer.vocab_size:
        console.note("every token was kept")
    elif max_tokens is not None:
        console.warn(
            "under --max-tokens the vocabulary shows which rare words your text uses; "
            "leave the flag out if the text is private and the model will be shared"
        )
    if "auto_map" in plan.configs["config.json"]:
        console.note("config.json has an auto_map; the code files that it names are not copied")
