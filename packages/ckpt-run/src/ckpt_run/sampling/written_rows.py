"""Calibration rows for an encoder, which writes none: built-in text, in its own frame."""

from collections.abc import Iterator
from itertools import chain, cycle

from ckpt_run.abilities import read_abilities
from ckpt_run.model import facts
from ckpt_run.sampling.leads import read_texts
from ckpt_run.tokenizer.framing import Frame
from ckpt_run.tokenizer.loading import ModelTokenizer
from manifest_common import Checkpoint, Row

_LONGEST = 64
# Lengths are multiples of this, since only rows of one length run as a batch.
_LENGTH_STEP = 8


def written_rows(checkpoint: Checkpoint, pairs: bool) -> list[Row]:
    """Questions and passages. With `pairs`, every other passage follows a question."""
    tokenizer, texts = ModelTokenizer(checkpoint.source), read_texts("leads.toml")
    own = read_texts("encoder_texts.toml")
    longest = min(_LONGEST, facts.positions(checkpoint.require_config()) or _LONGEST)
    foreign = [texts["languages"][code] for code in read_abilities(tokenizer, None).languages]
    asked = [
        *(turns[-1] for turns in texts["questions"]),
        *own["messages"],
        *chain(*(t["questions"] for t in foreign)),
    ]
    written = [*own["news"], *texts["prose"], *texts["code"]]
    written += chain(*(t["passages"] for t in (texts, *foreign)))
    questions = [ids for ids in map(tokenizer.encode, asked) if ids]
    room = max(1, longest - tokenizer.single.size)
    passages = [piece for text in written for piece in _pieces(tokenizer.encode(text), room)]

    rows = [_framed(tokenizer.single, [ids], longest) for ids in (*questions, *passages)]
    if pairs:
        for number, (passage, other) in enumerate(zip(passages, cycle(questions), strict=False)):
            # Half of the queries are the passage's own words, so that some pairs match.
            query = other if number % 2 else passage[: len(passage) // 4 + 1]
            rows.append(_framed(tokenizer.pair, [query[: room // 3 + 1], passage], longest))
    return rows


def _pieces(ids: list[int], size: int) -> Iterator[list[int]]:
    return (ids[start : start + size] for start in range(0, len(ids), size))


def _framed(frame: Frame, texts: list[list[int]], longest: int) -> Row:
    """The last text is cut to give a length that other rows have too."""
    *first, last = texts
    others = frame.size + sum(map(len, first))
    length = min(longest, (others + len(last)) // _LENGTH_STEP * _LENGTH_STEP)
    ids, types = list(frame.specials[0]), list(frame.special_types[0])
    for at, text in enumerate([*first, last[: max(1, length - others)]]):
        ids += text + frame.specials[at + 1]
        types += [frame.text_types[at]] * len(text) + frame.special_types[at + 1]
    return Row(ids, [1] * len(ids), types)
