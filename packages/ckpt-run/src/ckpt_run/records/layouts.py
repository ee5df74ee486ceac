"""Decide which columns hold a record's text, from their names and a file's first rows."""

import re
import statistics
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from ckpt_run.records.columns import fold, listing
from ckpt_run.records.errors import BadRow

CHATS = ("messages", "conversations", "conversation", "chat", "dialog", "dialogue")
_TEXTS = (
    "text", "content", "sentence", "document", "article", "body", "query", "question", "prompt",
    "utterance",
)  # fmt: skip
PAIRS = (
    ("text", "text_pair"),
    ("sentence1", "sentence2"),
    ("question1", "question2"),
    ("premise", "hypothesis"),
)
_EXCHANGES = (
    ("instruction", "output"),
    ("instruction", "response"),
    ("prompt", "completion"),
    ("prompt", "response"),
    ("question", "answer"),
    ("question", "response"),
    ("query", "response"),
    ("inputs", "targets"),
)
KNOWN_COLUMNS = frozenset(("input_ids", *CHATS, *_TEXTS, *(p[0] for p in PAIRS + _EXCHANGES)))

SYSTEMS = ("system", "system_prompt")
HEADINGS = (*SYSTEMS, "title", "subject", "headline", "heading")
ASKS = ("instruction", "prompt", "question", "query", "problem", "anchor", "claim", "input")
ANSWERS = (
    "reasoning", "rationale", "solution", "answer", "answers", "response", "completion", "output",
    "reply", "explanation", "summary", "highlights", "target", "tgt", "translation",
)  # fmt: skip
# These hold text in one data set, and a label or a data set's name in the next.
_DOUBTFUL = ("source", "src", "target", "tgt")
_CHAT_PARTS = ("tools", "history")
_MORE_TEXTS = frozenset((
    *_TEXTS, *HEADINGS, *ASKS, *ANSWERS, *_DOUBTFUL, *(n for pair in PAIRS for n in pair),
    "passage", "passages", "context", "contexts", "paragraph", "abstract", "evidence", "review",
    "message", "description", "caption", "story", "positive", "negative", "negatives", "pos", "neg",
    "choices", "options", "endings", "documents", *_CHAT_PARTS,
))  # fmt: skip
_NUMBERED = re.compile(r"(text|sentence|sent|question|answer|option|choice|ending)[ _]?[\dabcd]")
_OPTIONS = ("abcde", ("opa", "opb", "opc", "opd"))  # of a multiple-choice question
_CANDIDATE = re.compile(r"(chosen|rejected)(_response)?|response_?(chosen|rejected|[\dabjk])")
# A column whose name ends in one of these words describes a record, and is no part of its text.
_ABOUT = frozenset((
    "id", "ids", "idx", "index", "label", "labels", "class", "category", "categories", "intent",
    "topic", "tag", "tags", "type", "kind", "sentiment", "score", "rating", "split", "lang",
    "language", "url", "link", "path", "file", "filename", "name", "author", "authors",
    "date", "time", "timestamp", "created", "license", "meta", "metadata", "parse", "dataset",
))  # fmt: skip
_SENTENCE_WORDS = 4
_ASK = "name the text with --text-column, or combine columns with --template '{a} {b[0].c}'"

Kind = Literal["ids", "chat", "exchange", "preference", "pair", "text"]

# The first layout whose columns are all present wins.
_LAYOUTS: list[tuple[Kind, tuple[str, ...]]] = [
    ("ids", ("input_ids",)),
    *(("chat", (name,)) for name in CHATS),
    *(("exchange", names) for names in _EXCHANGES),
    *(("pair", names) for names in PAIRS),
    *(("text", (name,)) for name in _TEXTS),
]


@dataclass(frozen=True)
class Layout:
    kind: Kind
    names: tuple[str, ...]  # for a preference: its prompt or "", then the candidate answers
    beside: tuple[str, ...] = ()  # further columns whose text belongs to the record
    guessed: bool = False


@dataclass(frozen=True)
class _Profile:
    """What a column's cells are like, for the most part."""

    lettered: bool
    prose: bool
    words: float
    repeated: bool  # short and few, as labels are

    @property
    def sentences(self) -> bool:
        return self.prose and self.words >= _SENTENCE_WORDS and not self.repeated


class Layouts:
    """The layout of each row of one file. Columns in `labels` are never text beside other text."""

    def __init__(self, head: Sequence[Any], labels: Collection[str]) -> None:
        self._head = [{fold(k): v for k, v in r.items()} for r in head if isinstance(r, Mapping)]
        self._labels = set(map(fold, labels))
        self._known: dict[tuple[str, ...], Layout | None] = {}

    def of(self, row: Mapping[str, Any], used: tuple[str, ...]) -> Layout | None:
        """`used` names the cells that are not blank. None stands for a row with no text."""
        key = (*used, "", *row)
        if key not in self._known:
            if len(self._known) > 1024:
                self._known.clear()
            self._known[key] = self._decide(row, used)
        return self._known[key]

    def other_texts(self, row: Mapping[str, Any], taken: Collection[str]) -> list[str]:
        """The columns beside `taken` that hold text, or may."""
        profiles = {name: self._profile(name, row[name]) for name in row if name not in taken}
        worded = {n: p for n, p in profiles.items() if p.lettered and n not in self._labels}
        return [n for n, p in worded.items() if _is_text(n, p) or _may_be_text(n, p)]

    def _decide(self, row: Mapping[str, Any], used: tuple[str, ...]) -> Layout | None:
        # In a table of mixed rows, the columns that a row does not use are null or empty.
        fits = (found for have in (used, row) for found in _LAYOUTS if set(found[1]) <= set(have))
        fit = next(fits, None)
        kind, names = fit or ("text", ())
        if kind == "ids" and names[0] in used:
            return Layout(kind, names)
        profiles = {n: self._profile(n, row[n]) for n in row if n not in self._labels}
        others = {n: p for n, p in profiles.items() if n in used and p.lettered}
        if candidates := [n for n, p in others.items() if _CANDIDATE.fullmatch(n) and _varies(p)]:
            asks = (*CHATS, *ASKS, *_TEXTS, "context")
            kind, names = "preference", (next((n for n in asks if n in used), ""), *candidates)
        beside = [n for n, p in others.items() if n not in names and _is_text(n, p)]
        for options in _OPTIONS:
            if names and set(options[:3]) <= set(used):
                beside += [name for name in options if name in others and _varies(others[name])]
        doubtful = [name for name in others if name in _DOUBTFUL]
        if len(doubtful) == 2 and all(others[n].prose and not others[n].repeated for n in doubtful):
            beside = [name for name in others if name in (*beside, *doubtful)]
        if kind == "chat":  # an exported chat's title is no part of it
            beside = [name for name in beside if name in SYSTEMS or name not in HEADINGS]
        if not names:
            names = tuple(beside[:1]) or self._guess(row, profiles)
            beside = beside[1:]
            if set(names) <= {*HEADINGS, *_DOUBTFUL} and not beside:
                names = self._guess(row, profiles)
        for name, profile in others.items():
            if name not in (*names, *beside, *_MORE_TEXTS) and _may_be_text(name, profile):
                raise BadRow(
                    f"the column {name!r} holds text too; leave it out with --ignore-column, {_ASK}"
                )
        if set(names).isdisjoint(used):
            if not beside:
                return None
            kind, names, beside = "text", (beside[0],), beside[1:]
        return Layout(kind, names, tuple(beside), guessed=not fit and not candidates)

    def _guess(self, row: Mapping[str, Any], profiles: Mapping[str, _Profile]) -> tuple[str, ...]:
        """The one column that can hold the text, in a file whose column names say nothing."""
        worded = {n: p for n, p in profiles.items() if p.lettered}
        varied = {n: p for n, p in worded.items() if not p.repeated} or worded
        found = [n for n, p in varied.items() if p.sentences]
        found = found or [n for n in varied if not _is_about(n)]
        alone = len(found) == 1 and varied[found[0]].prose
        if alone and isinstance(row[found[0]], str | float | None):
            return (found[0],)
        raise BadRow(f"found no text column among {listing(row)}; {_ASK}")

    def _profile(self, name: str, value: Any) -> _Profile:
        cells = [text for row in self._head if (text := _longest(row.get(name)))]
        cells = cells or [_longest(value)]
        words = statistics.median(map(count_words, cells))
        return _Profile(
            lettered=2 * sum(bool(re.search(r"[^\W\d]", cell)) for cell in cells) > len(cells),
            prose=2 * sum(map(is_prose, cells)) > len(cells),
            words=words,
            repeated=len(cells) >= max(4, 2 * len(set(cells))) and words < 2 * _SENTENCE_WORDS,
        )


def _varies(profile: _Profile) -> bool:
    return profile.prose or not profile.repeated


def _is_text(name: str, profile: _Profile) -> bool:
    if name in _DOUBTFUL:
        return profile.prose and profile.words >= 3 and not profile.repeated
    if name in ("output", "input", "description"):
        return not profile.repeated or profile.words >= _SENTENCE_WORDS
    return bool(name in _MORE_TEXTS or _NUMBERED.fullmatch(name)) and _varies(profile)


def _may_be_text(name: str, profile: _Profile) -> bool:
    if _is_about(name):
        return False
    named_as_text = not _MORE_TEXTS.isdisjoint(_words_of(name)[-1:])  # such as review_title
    return profile.sentences or (named_as_text and profile.prose and not profile.repeated)


def _is_about(name: str) -> bool:
    words = _words_of(name) or [""]
    return words[-1] in _ABOUT or words[0] in ("label", "class", "category", "intent", "created")


def _words_of(name: str) -> list[str]:
    return re.findall(r"[^\W\d_]+", name)


def is_column_name(cell: str) -> bool:
    """Whether a cell is short, and has a word that columns are often named with."""
    words = _words_of(fold(cell))
    return len(words) <= 2 and any(w in _ABOUT or w in _MORE_TEXTS or w in CHATS for w in words)


def is_prose(text: str) -> bool:
    return bool(re.search(r"[^\W\d][,.:;!?]? +\w|[^\x00-\u024f]{4}", text))


def count_words(text: str) -> int:
    """Of a text's start. Scripts that put no space between words get one for two characters."""
    return len(re.findall(r"[\u0e00-\u0eff\u3040-\u9fff]{1,2}|(?<!\S)\W*[^\W\d]", text[:400]))


def strings_in(value: Any, depth: int = 0) -> Iterator[str]:
    """The texts of a cell, which may be a list or an object, without their ids and labels."""
    if isinstance(value, str):
        yield from filter(str.strip, [value])
    elif depth < 6 and isinstance(value, Mapping):
        for key, item in value.items():
            if fold(key) not in (*_ABOUT, "role", "from"):
                yield from strings_in(item, depth + 1)
    elif depth < 6 and isinstance(value, list | tuple):
        for item in value:
            yield from strings_in(item, depth + 1)
    elif getattr(value, "ndim", 0) and getattr(value.dtype, "kind", "") in ("O", "U"):
        yield from strings_in(value.tolist(), depth)


def _longest(value: Any) -> str:
    return max(strings_in(value), key=len, default="")[:2000]
