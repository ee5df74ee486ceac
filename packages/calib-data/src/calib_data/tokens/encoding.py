"""Tokenize records so that special tokens appear once and survive truncation."""

import functools
import os
import unicodedata
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from tokenizers import Tokenizer

from calib_data.tokens.chat_template import ChatRenderer
from calib_data.tokens.words import MOST_CORES, WordCache, words_are_independent
from ckpt_run.records.chats import Chat
from ckpt_run.records.errors import BadRow
from ckpt_run.records.recognition import Record
from ckpt_run.records.token_ids import IdArray, ReadyIds
from ckpt_run.tokenizer import settings
from ckpt_run.tokenizer.framing import kept_spans
from ckpt_run.tokenizer.loading import ModelTokenizer
from ckpt_run.tokenizer.windows import WINDOW_CHARS, encode_long
from manifest_common import Row


@dataclass(frozen=True, slots=True)
class Encoded:
    """One record's tokens. For packing they are whole and have no frame."""

    ids: IdArray
    type_ids: IdArray | None
    real: int  # tokens that are not special, before any cut
    trimmed: int
    notes: tuple[str, ...]
    ended: bool = False  # by its own line break, so it needs no separator
    answers: tuple[tuple[int, int], ...] = ()
    needs: int | None = None  # the length that keeps an answer, if the cut left none


@dataclass(slots=True)
class _Texts:
    texts: Sequence[str]
    notes: tuple[str, ...]
    ended: bool = False
    continues: bool = False
    ready: ReadyIds | None = None  # a template writes its own special tokens, and ids have theirs


class Encoder:
    """`seq_len` is None when the records will be packed. `prompt` goes before each plain text.

    With `line_breaks`, a line of a text file keeps what ends it. `in_bulk` is for a whole corpus.
    """

    def __init__(
        self,
        tokenizer: ModelTokenizer,
        renderer: ChatRenderer,
        seq_len: int | None,
        prompt: str = "",
        line_breaks: bool = False,
        in_bulk: bool = False,
    ) -> None:
        self._tokenizer, self._renderer, self._seq_len = tokenizer, renderer, seq_len
        self._prompt = prompt
        by_words = in_bulk and (os.cpu_count() or 1) <= MOST_CORES
        by_words = by_words and words_are_independent(tokenizer.backend)
        self._words = WordCache(tokenizer.backend) if by_words else None
        self._opening, self._closing = tokenizer.single.specials
        self._with_types = tokenizer.makes_type_ids and seq_len is not None
        # To BERT's and T5's tokenizers a line break is a space, which they put between texts.
        encode = tokenizer.backend.encode
        self._line_breaks = line_breaks and encode("a\nb").ids != encode("a b").ids

    def encode(self, records: Sequence[Record]) -> list[Encoded | BadRow]:
        texts = [self._texts(record) for record in records]
        good = [found for found in texts if isinstance(found, _Texts)]
        starting = [text for found in good if not found.continues for text in found.texts]
        continuing = [text for found in good if found.continues for text in found.texts]
        starting_ids = _ids(self._tokenizer.backend, starting, self._words)
        continuing_ids = _ids(self._unspaced, continuing, self._words) if continuing else iter(())
        encoded: list[Encoded | BadRow] = []
        for found in texts:
            if isinstance(found, BadRow):
                encoded.append(found)
            else:
                ids = continuing_ids if found.continues else starting_ids
                encoded.append(self._finish([next(ids) for _ in found.texts], found))
        return encoded

    def unpacked_ids(self, text: str) -> IdArray:
        """The row that a text has by itself, uncut."""
        body = self._bare(next(_ids(self._tokenizer.backend, [self._prompt + text])))
        return np.array(self._opening + body.tolist() + self._closing, np.int32)

    @functools.cached_property
    def _unspaced(self) -> Tokenizer:
        """For text that goes on from other text, where SentencePiece must add no space."""
        backend = self._tokenizer.backend
        if not settings.adds_prefix_space(backend):
            return backend
        copy: Tokenizer = Tokenizer.from_str(backend.to_str())
        copy.encode_special_tokens = backend.encode_special_tokens
        settings.set_prefix_space(copy, False)
        return copy

    def _texts(self, record: Record) -> _Texts | BadRow:
        content, notes = record.content, record.notes
        if isinstance(content, ReadyIds):
            return _Texts((), notes, ready=content)
        if isinstance(content, Chat):
            try:
                row, changes = self._renderer.render(content)
            except BadRow as problem:
                return problem
            ready = ReadyIds(np.array(row.input_ids, np.int32), answers=row.answers)
            return _Texts((), (*notes, *changes), ready=ready)
        texts = [content] if isinstance(content, str) else list(content)
        if not all(unicodedata.is_normalized("NFC", text) for text in texts):
            notes = (*notes, "decomposed_accents")
        texts[0] = (self._prompt if record.prompt is None else record.prompt) + texts[0]
        if record.line and self._line_breaks:
            return _Texts((texts[0] + record.line.ending,), notes, True, record.line.continues)
        if record.joined and len(texts) == 2 and not self._tokenizer.pair.specials[1]:
            texts[0] += "\n\n"
        return _Texts(texts, notes)

    def _finish(self, bodies: list[IdArray], found: _Texts) -> Encoded:
        ready = found.ready
        parts = [ready.ids] if ready else bodies
        answers, needs = ready.answers if ready else (), None
        real = sum(
            len(p) - int(np.count_nonzero(self._tokenizer.is_special.take(p))) for p in parts
        )
        if ready and self._seq_len is not None:
            kept = self._cut(ready, self._seq_len)
            ids, trimmed = kept.ids, len(ready.ids) - len(kept.ids)
            types = np.zeros_like(ids) if kept.type_ids is None else kept.type_ids
            if trimmed and answers and not any(0 < start < len(ids) for start, _ in kept.answers):
                from_left = self._tokenizer.truncation_side == "left"
                needs = len(ready.ids) if from_left else min(answers[0][1], len(ready.ids))
            answers = kept.answers
        elif self._seq_len is not None:
            ids, types, trimmed = self._framed([self._bare(p) for p in parts], self._seq_len)
        else:
            ids, types, trimmed = self._bare(parts[0]), None, 0
            if answers and (shift := self._opening_size(parts[0])):
                answers = tuple((max(start - shift, 0), stop - shift) for start, stop in answers)
            if len(parts) == 2:
                between = np.array(self._tokenizer.pair.specials[1], np.int32)
                ids = np.concatenate([ids, between, self._bare(parts[1])])
        notes = (*found.notes, "truncated") if trimmed else found.notes
        types = types if self._with_types else None
        return Encoded(ids, types, real, trimmed, notes, found.ended, answers, needs)

    def _opening_size(self, ids: IdArray) -> int:
        return len(self._opening) if ids[: len(self._opening)].tolist() == self._opening else 0

    def _bare(self, ids: IdArray) -> IdArray:
        """Without the frame that text rendered elsewhere may already spell out."""
        ids = ids[self._opening_size(ids) :]
        if self._closing and ids[-len(self._closing) :].tolist() == self._closing:
            ids = ids[: -len(self._closing)]
        return ids

    def _cut(self, ready: ReadyIds, seq_len: int) -> ReadyIds:
        if len(ready.ids) <= seq_len:
            return ready
        given = None if ready.type_ids is None else ready.type_ids.tolist()
        row = Row(ready.ids.tolist(), [1] * len(ready.ids), given, answers=ready.answers)
        kept = self._tokenizer.cut(row, seq_len)
        types = None if given is None else np.array(kept.token_type_ids, np.int32)
        return ReadyIds(np.array(kept.input_ids, np.int32), types, kept.answers)

    def _framed(self, parts: list[IdArray], seq_len: int) -> tuple[IdArray, IdArray, int]:
        frame = self._tokenizer.single if len(parts) == 1 else self._tokenizer.pair
        lengths = [len(part) for part in parts]
        spans = kept_spans(lengths, frame.size, seq_len, self._tokenizer.truncation_side)
        ids, types = list(frame.specials[0]), list(frame.special_types[0])
        for at, (part, span) in enumerate(zip(parts, spans, strict=True)):
            ids += part[span].tolist() + frame.specials[at + 1]
            types += [frame.text_types[at]] * len(part[span]) + frame.special_types[at + 1]
        trimmed = sum(lengths) + frame.size - len(ids)
        return np.array(ids, np.int32), np.array(types, np.int32), trimmed


def _ids(
    tokenizer: Tokenizer, texts: list[str], words: WordCache | None = None
) -> Iterator[IdArray]:
    short = [text for text in texts if len(text) <= WINDOW_CHARS]
    if words:
        found = words.ids(short)
    else:
        encodings = tokenizer.encode_batch_fast(short, add_special_tokens=False)
        found = (np.array(encoding.ids, np.int32) for encoding in encodings)
    for text in texts:
        yield encode_long(tokenizer, text) if len(text) > WINDOW_CHARS else next(found)
