"""Comparing a model with one whose vocabulary was cut from its own.

Rows are always in the cut's ids. An encoder with a task reads the text with its own tokenizer.
A model that scores its vocabulary, or gives hidden states, reads the same tokens.
"""

import sys
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from ckpt_run.measuring.held_out import KEY, HeldOut, read_pairs
from ckpt_run.measuring.lineage import Gone
from ckpt_run.model import facts
from ckpt_run.model.bundles import METADATA, TOKENIZER_DIR
from ckpt_run.tokenizer.loading import ModelTokenizer, NoTokenizer
from ckpt_run.tokenizer.spelling import Speller, ids_of
from manifest_common import Checkpoint, Row, ToolError
from manifest_common.artifacts.rows import Rows
from manifest_common.manifest import Input, find_manifest, read_manifest
from manifest_common.model.source import ModelSource
from manifest_common.terminal import console

_SAMPLE = 64  # rows that tell which tokenizer made a file with no manifest


@dataclass(frozen=True, slots=True)
class _Respelled(Row):
    original: Row = field(kw_only=True)


class VocabularyCut:
    """`kept` has the original's id for each of the cut's."""

    def __init__(
        self, original: ModelTokenizer, cut: ModelTokenizer, kept: list[int], file: HeldOut | None
    ) -> None:
        self.original, self.tokenizer, self.kept, self._file = original, cut, kept, file
        self.size = len(kept)
        self._theirs, self._ours = Speller(original), Speller(cut)

    def held_out(self, length: int | None) -> list[Row]:
        """Rows of the kind that the vocabulary was cut for, which had no say in it."""
        if self._file is None:
            raise ToolError("the cut vocabulary has no manifest that names its held-out rows")
        pairs = read_pairs(self._file, self.original.backend, self.tokenizer.backend)
        return [self._paired(theirs, ours, length) for theirs, ours in pairs]

    def rows(self, rows: Rows, length: int | None) -> list[Row]:
        """Rows of either tokenizer, in the cut's ids and no longer than `length`."""
        if self._is_original(rows):
            rows.require_model(self.original.vocab_size)
            return self.from_original(rows, length)
        rows.require_model(self.size, self.tokenizer.fingerprint)
        found = [self.tokenizer.cut(row, self._limit(length)) for row in rows]
        if unknown := sum(self.tokenizer.unknown_id in row.input_ids for row in found):
            console.warn(
                f"{unknown:,} rows of {rows.name} hold text that the cut tokenizer could not "
                "spell, so the original does not see it either, and that loss is not measured"
            )
        return found

    def require_own(self, rows: Rows) -> None:
        """Refuse the original's rows, for a step that feeds them to the cut model as they are."""
        if self._is_original(rows):
            raise ToolError(
                f"the rows in {rows.name} come from the tokenizer before its vocabulary was cut; "
                f"rebuild them with `calib-data build --tokenizer {self.tokenizer.source.name}`"
            )

    def from_original(self, rows: Sequence[Row], length: int | None) -> list[Row]:
        backend = self.tokenizer.backend
        return [
            self._paired(row, self._theirs.respell(row, backend, smaller=True), length)
            for row in map(Row.unpadded, rows)
        ]

    def for_original(self, row: Row, own_tokenizer: bool) -> Row:
        if not own_tokenizer:
            ids = [self.kept[i] for i in row.input_ids]
            return Row(ids, row.attention_mask, row.token_type_ids, answers=row.answers)
        if isinstance(row, _Respelled):
            return row.original
        return self.same_text(row)

    def same_text(self, row: Row) -> Row:
        """As the original's tokenizer splits just the text that the row holds."""
        respelled = self._ours.respell(row, self.original.backend, smaller=False)
        return self.original.cut(respelled, self._limit(None))

    def _is_original(self, rows: Rows) -> bool:
        if rows.fingerprint:
            return self.original.fingerprint == rows.fingerprint != self.tokenizer.fingerprint
        if any(max(row.unpadded().input_ids) >= self.tokenizer.vocab_size for row in rows):
            return True
        sample = rows[:: -(-len(rows) // _SAMPLE)]
        theirs, ours = (sum(map(side.could_write, sample)) for side in (self._theirs, self._ours))
        return theirs > ours

    def _paired(self, theirs: Row, ours: Row, length: int | None) -> Row:
        ours = self.tokenizer.cut(ours, self._limit(length))
        theirs = self.original.cut(theirs, self._limit(length))
        return _Respelled(
            ours.input_ids,
            ours.attention_mask,
            ours.token_type_ids,
            answers=ours.answers,
            original=theirs,
        )

    def _limit(self, length: int | None) -> int:
        return min(length or sys.maxsize, self.original.position_limit or sys.maxsize)


def cut_between(original: Checkpoint, candidate: Path) -> VocabularyCut | None:
    """How a checkpoint's, a bundle's or a package's vocabulary was cut from `original`'s."""
    around = [candidate.parent] if candidate.suffix == ".mlpackage" else []
    made = next(map(read_manifest, filter(find_manifest, [candidate, *around])), None)
    return find_cut(original, Input("model", candidate, manifest=made))


def cut_step(source: Input) -> Input | None:
    """The last step of a lineage that cut the vocabulary."""
    made = ((item, item.manifest.results) for item in _chain(source) if item.manifest)
    return next((item for item, done in made if isinstance(done.get(KEY), dict)), None)


def find_cut(
    original: Checkpoint, source: Input, file: HeldOut | None = None
) -> VocabularyCut | None:
    """None if `source` has the original's vocabulary, or an unrelated one that no step cut.

    `file` has the held-out rows of a cut that has no manifest yet.
    """
    step = cut_step(source)
    theirs = _first_tokenizer([original.source])
    ours = _first_tokenizer(map(ModelSource, _tokenizer_folders(source, step)))
    if theirs and ours:
        table = facts.vocabulary(original.require_config()) or 0
        pieces = (ours.backend.id_to_token(index) or "" for index in range(ours.vocab_size))
        kept = ids_of(pieces, theirs.backend)
        if len(kept) == ours.vocab_size and kept == sorted(kept):
            kept = [index for index in kept if index < table]  # a token may have no row
            size = facts.vocabulary(ours.model_config) or len(kept)
            if size == len(kept) < table:
                return VocabularyCut(theirs, ours, kept, HeldOut.of(step) if step else file)
            if size == table and ours.vocab_size == theirs.vocab_size:
                return None
    if step:
        raise Gone(
            f"the cut tokenizer of {step.path} is gone, or is no part of {original.source.name}'s"
        )
    return None


def _first_tokenizer(sources: Iterable[ModelSource]) -> ModelTokenizer | None:
    for source in sources:
        with suppress(NoTokenizer):
            return ModelTokenizer(source)
    return None


def _chain(source: Input) -> Iterator[Input]:
    item: Input | None = source
    while item:
        yield item
        earlier = item.manifest.inputs if item.manifest else ()
        item = next((each for each in earlier if each.role == "model"), None)


def _tokenizer_folders(source: Input, step: Input | None) -> Iterator[Path]:
    """A bare package has no tokenizer, so those of the steps back to the cut count too."""
    for item in _chain(source):
        if item.path and item.path.suffix == ".mlpackage":
            if item.path.with_name(METADATA).is_file():
                yield item.path.with_name(TOKENIZER_DIR)
        elif item.path:
            yield from (item.path, item.path / TOKENIZER_DIR)
        if step is None or item is step:
            return
