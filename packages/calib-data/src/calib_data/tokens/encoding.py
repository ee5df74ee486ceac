"""Tokenize records so that special tokens appear once and survive truncation."""

import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from calib_data.records.chats import Chat
from calib_data.records.recognition import Record
from calib_data.records.token_ids import IdArray, ReadyIds
from calib_data.tally import BadRow
from calib_data.tokens.chat_template import ChatRenderer
from ckpt_run.tokenizer.framing import Frame
from ckpt_run.tokenizer.loading import ModelTokenizer
from manifest_common import UsageError


@dataclass(frozen=True, slots=True)
class Encoded:
    """One record's tokens. For packing they are whole and have no frame."""

    ids: IdArray
    type_ids: IdArray | None
    real: int  # tokens that are not special, before any cut
    trimmed: int
    notes: tuple[str, ...]


class Encoder:
    """`seq_len` is None when the records will be packed."""

    def __init__(
        self, tokenizer: ModelTokenizer, renderer: ChatRenderer, seq_len: int | None
    ) -> None:
        self._tokenizer, self._renderer, self._seq_len = tokenizer, renderer, seq_len
        self._opening, self._closing = tokenizer.single.specials
        self._with_types = tokenizer.makes_type_ids and seq_len is not None

    def encode(self, records: Sequence[Record]) -> list[Encoded | BadRow]:
        texts = [self._texts(record) for record in records]
        flat = [text for found in texts if not isinstance(found, BadRow) for text in found[0]]
        encodings = self._tokenizer.backend.encode_batch_fast(flat, add_special_tokens=False)
        tokens = (np.fromiter(e.ids, np.int32, len(e)) for e in encodings)
        return [
            found
            if isinstance(found, BadRow)
            else self._finish(record, [next(tokens) for _ in found[0]], found[1])
            for record, found in zip(records, texts, strict=True)
        ]

    def _texts(self, record: Record) -> tuple[Sequence[str], tuple[str, ...]] | BadRow:
        content, notes = record.content, record.notes
        if isinstance(content, ReadyIds):
            return (), notes
        if isinstance(content, Chat):
            try:
                text, changes = self._renderer.render(content)
            except BadRow as problem:
                return problem
            return (text,), (*notes, *changes)
        texts = (content,) if isinstance(content, str) else content
        if not all(unicodedata.is_normalized("NFC", text) for text in texts):
            notes = (*notes, "decomposed_accents")
        return texts, notes

    def _finish(self, record: Record, bodies: list[IdArray], notes: tuple[str, ...]) -> Encoded:
        content = record.content
        # A template writes its own special tokens, and ready ids have theirs.
        complete = isinstance(content, ReadyIds | Chat)
        given_types = content.type_ids if isinstance(content, ReadyIds) else None
        parts = [content.ids] if isinstance(content, ReadyIds) else bodies
        real = sum(
            len(p) - int(np.count_nonzero(self._tokenizer.is_special.take(p))) for p in parts
        )
        if complete and self._seq_len is not None:
            ids, types, trimmed = self._cut_complete(parts[0], given_types, self._seq_len)
        elif self._seq_len is not None:
            frame = self._tokenizer.single if len(parts) == 1 else self._tokenizer.pair
            ids, types, trimmed = _framed([self._bare(p) for p in parts], frame, self._seq_len)
        else:
            ids, types, trimmed = self._bare(parts[0]), None, 0
            if len(parts) == 2:
                between = np.array(self._tokenizer.pair.specials[1], np.int32)
                ids = np.concatenate([ids, between, self._bare(parts[1])])
        notes = (*notes, "truncated") if trimmed else notes
        return Encoded(ids, types if self._with_types else None, real, trimmed, notes)

    def _bare(self, ids: IdArray) -> IdArray:
        """Without the frame that text rendered elsewhere may already spell out."""
        if self._opening and ids[: len(self._opening)].tolist() == self._opening:
            ids = ids[len(self._opening) :]
        return ids[: len(ids) - self._closing_length(ids)]

    def _closing_length(self, ids: IdArray) -> int:
        size = len(self._closing)
        return size if size and ids[-size:].tolist() == self._closing else 0

    def _cut_complete(
        self, ids: IdArray, types: IdArray | None, seq_len: int
    ) -> tuple[IdArray, IdArray, int]:
        types = np.zeros_like(ids) if types is None else types
        if len(ids) <= seq_len:
            return ids, types, 0
        closing = self._closing_length(ids)
        removed = slice(seq_len - closing, len(ids) - closing)
        return np.delete(ids, removed), np.delete(types, removed), len(ids) - seq_len


def _framed(parts: list[IdArray], frame: Frame, seq_len: int) -> tuple[IdArray, IdArray, int]:
    room = seq_len - frame.size
    if room < len(parts):
        raise UsageError(
            f"--seq-len {seq_len} leaves no room for text beside {frame.size} special tokens"
        )
    lengths = _fit([len(part) for part in parts], room)
    ids, types = list(frame.specials[0]), list(frame.special_types[0])
    for at, (part, length) in enumerate(zip(parts, lengths, strict=True)):
        ids += part[:length].tolist() + frame.specials[at + 1]
        types += [frame.text_types[at]] * length + frame.special_types[at + 1]
    return np.array(ids, np.int32), np.array(types, np.int32), sum(map(len, parts)) - sum(lengths)


def _fit(lengths: list[int], room: int) -> list[int]:
    """Shorten the longer text of a pair first, as tokenizers' `longest_first` does."""
    if len(lengths) == 1:
        return [min(lengths[0], room)]
    shorter = min(*lengths, room // 2)
    longer = min(max(lengths), room - shorter)
    return [longer, shorter] if lengths[0] > lengths[1] else [shorter, longer]
