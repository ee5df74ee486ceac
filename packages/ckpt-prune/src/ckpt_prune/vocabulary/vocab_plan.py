"""Decide everything about a cut of the vocabulary. Nothing here reads a weight."""

from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from ckpt_prune.cuts.cut_plan import Copy
from ckpt_prune.vocabulary.choice import Choice, Chooser
from ckpt_prune.vocabulary.configs import Configs
from ckpt_prune.vocabulary.pieces import Pieces
from ckpt_prune.vocabulary.tables import find_tables, require_cuttable
from ckpt_prune.vocabulary.tokenizer_files import LEFT_OUT, frame_ids, tokenizer_files
from ckpt_prune.vocabulary.usage import Survey, survey, written_ids
from ckpt_run import row_marks
from ckpt_run.model.shards import plan_shards
from ckpt_run.tokenizer.loading import ModelTokenizer
from manifest_common.artifacts.rows import Rows
from manifest_common.errors import ToolError
from manifest_common.model.checkpoint import Checkpoint
from manifest_common.model.headers import TensorInfo


@dataclass(frozen=True)
class VocabPlan:
    """`numbers` has the new id of each kept token, and `rows` the kept rows of a table.

    `unprompted` are the kept tokens that would stay without the held-out rows too.
    """

    tokenizer: ModelTokenizer
    kind: str
    spells_bytes: bool
    survey: Survey
    choice: Choice
    unprompted: set[int]
    numbers: dict[int, int]
    rows: Sequence[int]
    tables: set[str]
    shards: dict[str, list[Copy]]
    configs: dict[str, Any]
    files: dict[str, bytes]
    copied: list[str]
    left_out: list[str]

    @property
    def tensors(self) -> list[Copy]:
        return [tensor for shard in self.shards.values() for tensor in shard]


def _require_whole_text(rows: Rows) -> None:
    """Neither a repeat nor the order of the records changes which tokens they use."""
    if marks := row_marks.marks_of(rows.source, rows) - {row_marks.REARRANGED}:
        raise ToolError(
            f"the rows of {rows.name} {row_marks.fault(marks)}, so the rest of your text would "
            f"lose its tokens; {row_marks.how_to_rebuild(marks)}"
        )


def plan_vocabulary(
    checkpoint: Checkpoint, keep: Sequence[Rows], budget: int | None, shard_bytes: int
) -> VocabPlan:
    source, size = checkpoint.source, require_cuttable(checkpoint)
    tables, configs = find_tables(checkpoint, size), Configs(checkpoint)
    tokenizer = ModelTokenizer(source)
    for given in keep:
        given.require_model(min(size, tokenizer.vocab_size), tokenizer.fingerprint)
        _require_whole_text(given)
    pieces = Pieces(tokenizer)
    named = configs.named_ids(pieces.tokens) | written_ids(tokenizer) | frame_ids(pieces.data)
    found = survey(keep, tokenizer)
    if strangers := (named | found.whole.tokens.keys()) - pieces.tokens.keys():
        raise ToolError(
            f"the rows or tokenizer.json use token id {min(strangers)}, which the vocabulary of "
            f"{source.name} lacks"
        )

    chooser = Chooser(pieces, named, budget)
    choice = chooser.choose(found.whole)
    kept = sorted(choice.kept)
    numbers = {old: new for new, old in enumerate(kept)}
    # With every token kept, the padding stays too, so the model is the same as before.
    keeps_all = kept == list(range(tokenizer.vocab_size))
    rows = range(size) if keeps_all else [index for index in kept if index < size]

    def rows_below(limit: int) -> int:
        return bisect_left(rows, limit)

    def copy_of(name: str, tensor: TensorInfo) -> Copy:
        shape = (rows_below(tensor.shape[0]), *tensor.shape[1:]) if name in tables else tensor.shape
        return Copy(name, tensor.dtype, shape, tensor)

    copies = ([copy_of(name, tensor)] for name, tensor in checkpoint.tensors.items())
    changed = configs.changed(numbers, rows_below)
    files = tokenizer_files(source, pieces.data, numbers)
    others = [name for name in source.side_files() if name not in changed and name not in files]
    return VocabPlan(
        tokenizer=tokenizer,
        kind=pieces.kind,
        spells_bytes=bool(pieces.bytes),
        survey=found,
        choice=choice,
        unprompted=choice.kept & chooser.choose(found.others).kept,
        numbers=numbers,
        rows=rows,
        tables=tables,
        shards=plan_shards(copies, shard_bytes),
        configs=changed,
        files=files,
        copied=[name for name in others if name not in LEFT_OUT],
        left_out=[name for name in others if name in LEFT_OUT],
    )
