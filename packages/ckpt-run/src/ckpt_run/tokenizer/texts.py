"""A text or a pair as an encoder's row, with the place of each token in its text."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import takewhile, zip_longest

from ckpt_run.model.text_settings import TextSettings
from ckpt_run.tokenizer.framing import kept_spans
from ckpt_run.tokenizer.loading import ModelTokenizer
from ckpt_run.tokenizer.plain_text import plain_text_settings
from ckpt_run.tokenizer.settings import set_lowercase
from ckpt_run.tokenizer.windows import encode_windows
from manifest_common import Row

# The tokenizer needs over a hundred bytes a character, and no row reaches this far.
_MAX_CHARS = 1 << 19


@dataclass(frozen=True, slots=True)
class Token:
    id: int
    start: int
    end: int
    """In characters of the text. A token of the prompt ends at 0 or before."""


@dataclass(frozen=True)
class Framed:
    row: Row
    parts: list[list[Token]]
    """The tokens that the row has of each text."""
    starts: list[int]
    """Where each of those begins in the row."""
    cut: bool


def window_starts(count: int, size: int) -> range:
    """Of windows of `size` that overlap by half, and together hold `count` tokens."""
    step = max(size // 2, 1)
    return range(0, max(count - size, 0) + step, step) if count else range(0)


class TextEncoder:
    """`settings` default to those in the tokenizer's folder. Their lowercasing is set on it."""

    def __init__(self, tokenizer: ModelTokenizer, settings: TextSettings | None = None) -> None:
        self.tokenizer = tokenizer
        self.settings = settings or plain_text_settings(tokenizer)
        self._typed = tokenizer.makes_type_ids
        if self.settings.lower_case:
            set_lowercase(tokenizer.backend, True)

    def row(self, texts: Sequence[str], length: int) -> Row:
        return self.encode(texts, length).row

    def encode(self, texts: Sequence[str], length: int, prompt: str | None = None) -> Framed:
        """Cut as the tokenizer would. The prompt, or the default one, goes before the first."""
        parts = [self.tokens(text, "" if at else prompt) for at, text in enumerate(texts)]
        frame = self.tokenizer.single if len(texts) == 1 else self.tokenizer.pair
        sizes = [len(part) for part in parts]
        spans = kept_spans(sizes, frame.size, length, self.tokenizer.truncation_side)
        cut = sum(sizes) + frame.size > length or not all(map(self.reads_all, texts))
        return self.frame([part[span] for part, span in zip(parts, spans, strict=True)], cut)

    def tokens(self, text: str, prompt: str | None = None) -> list[Token]:
        prompt = self.settings.prompt if prompt is None else prompt
        first = max(len(text) - _MAX_CHARS, 0) if self.tokenizer.truncation_side == "left" else 0
        found = self.tokenizer.backend.encode(
            prompt + text[first : first + _MAX_CHARS], add_special_tokens=False
        )
        shift = first - len(prompt)
        tokens = [
            Token(token, start + shift, end + shift)
            for token, (start, end) in zip(found.ids, found.offsets, strict=True)
        ]
        return self._bare(tokens)

    def all_tokens(self, text: str, prompt: str) -> list[Token]:
        """As `tokens`, to the end of a text of any length."""
        found = []
        for ids, offsets in encode_windows(self.tokenizer.backend, prompt + text):
            places = (offsets - len(prompt)).tolist()
            found += [
                Token(token, *place) for token, place in zip(ids.tolist(), places, strict=True)
            ]
        return self._bare(found)

    def windows(self, tokens: list[Token], length: int) -> Iterator[tuple[Row, list[int]]]:
        """Rows that overlap by half, each with the positions in it that stand for the next of
        `tokens`. A token counts in the row where it has the most text on both sides."""
        room = length - self.tokenizer.single.size
        prompt = list(takewhile(lambda token: token.end <= 0, tokens[: room // 2]))
        body, size = tokens[len(prompt) :], max(room - len(prompt), 1)
        starts, done = window_starts(len(body), size), 0
        for at, following in zip_longest(starts, starts[1:]):
            framed = self.frame([prompt + body[at : at + size]])
            seam = len(body) if following is None else (following + at + size) // 2
            first = framed.starts[0] + len(prompt)
            of_prompt = range(framed.starts[0], first) if at == 0 else ()
            yield framed.row, [*of_prompt, *range(first + done - at, first + seam - at)]
            done = seam

    def _bare(self, tokens: list[Token]) -> list[Token]:
        """Without the special tokens that a text may already spell out at its ends."""
        opening, closing = self.tokenizer.single.specials
        if opening and [token.id for token in tokens[: len(opening)]] == opening:
            tokens = tokens[len(opening) :]
        if closing and [token.id for token in tokens[-len(closing) :]] == closing:
            tokens = tokens[: -len(closing)]
        return tokens

    @staticmethod
    def reads_all(text: str) -> bool:
        return len(text) <= _MAX_CHARS

    def frame(self, parts: list[list[Token]], cut: bool = False) -> Framed:
        """Put the special tokens around the tokens of one text or two."""
        frame = self.tokenizer.single if len(parts) == 1 else self.tokenizer.pair
        ids, types, starts = list(frame.specials[0]), list(frame.special_types[0]), []
        for at, part in enumerate(parts):
            starts.append(len(ids))
            ids += [token.id for token in part] + frame.specials[at + 1]
            types += [frame.text_types[at]] * len(part) + frame.special_types[at + 1]
        return Framed(Row(ids, [1] * len(ids), types if self._typed else None), parts, starts, cut)
