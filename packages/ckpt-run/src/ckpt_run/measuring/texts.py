"""The rows that judge a model, by their kind of text."""

from __future__ import annotations

import tomllib
from collections.abc import Iterable, Iterator, Sequence
from importlib.resources import files
from itertools import chain, zip_longest
from typing import TYPE_CHECKING

from ckpt_run.measuring.vocabulary import VocabularyCut
from ckpt_run.model import facts
from ckpt_run.tokenizer.chat import RejectedChat, load_template
from ckpt_run.tokenizer.loading import ModelTokenizer, NoTokenizer, row_cutter
from manifest_common import Checkpoint, Row, ToolError
from manifest_common.artifacts.rows import Rows
from manifest_common.terminal import console

if TYPE_CHECKING:
    from ckpt_run.measuring.reference import Reference

Kinds = dict[str, Sequence[Row]]

HELD_OUT = "held-out"
LEAST_TOKENS = 2048
_LEAST_OF_A_KIND = 768
# Rows of one length run as one batch. An encoder gives one figure for a row, so it gets more rows.
_TEXT_LENGTH, _CHAT_LENGTH, _ENCODER_LENGTH = 128, 160, 64


def standing_rows(
    original: Reference,
    cut: VocabularyCut | None,
    length: int | None,
    *,
    optional: bool = False,
    lenient: bool = False,
) -> Kinds:
    """What judges where the user's rows do not. `length` is the most tokens that the model takes.

    If a cut's held-out rows are gone, `optional` gives nothing, and `lenient` the built-in text.
    """
    checkpoint, causal = original.checkpoint, original.task == "causal"
    if cut:
        try:
            return _rows_after_cut(checkpoint, cut, causal, length, lenient)
        except ToolError:
            if not optional:
                raise
            return {}
    try:
        return dict(built_in_rows(checkpoint, causal, length))
    except NoTokenizer:
        raise ToolError(
            f"{checkpoint.source.name} has no tokenizer for the built-in text; "
            "give rows with --data, unlike any that calibrated the model"
        ) from None


def given_rows(
    rows: Rows, original: Reference, cut: VocabularyCut | None, length: int | None
) -> Sequence[Row]:
    """Both sides get the same tokens: as many of each row as both take."""
    if cut:
        return cut.rows(rows, length)
    config = original.checkpoint.require_config()
    rows.require_model(facts.vocabulary(config))
    limit = min(filter(None, (length, facts.positions(config))), default=None)
    if limit is None or all(sum(row.attention_mask) <= limit for row in rows):
        return rows
    shorten = row_cutter(original.checkpoint.source, original.task == "causal")
    return [shorten(row, limit) for row in rows]


def built_in_rows(checkpoint: Checkpoint, causal: bool, length: int | None) -> dict[str, list[Row]]:
    """Prose, code and, for a model with a chat template, chats. No row is longer than `length`."""
    texts = tomllib.loads(files(__package__).joinpath("texts.toml").read_text("utf-8"))
    tokenizer, config = ModelTokenizer(checkpoint.source), checkpoint.require_config()
    longest = min(filter(None, (length, facts.positions(config), _CHAT_LENGTH)))
    chats = list(_chats(tokenizer, texts["chat"], longest)) if causal else []
    share = max(_LEAST_OF_A_KIND, (LEAST_TOKENS + 1 - sum(map(len, chats))) // 2)
    size = min(longest, _TEXT_LENGTH if causal else _ENCODER_LENGTH)
    kinds = {
        kind: list(_windows(tokenizer, texts[kind], size, share)) for kind in ("prose", "code")
    }
    kinds |= {"chat": chats} if chats else {}
    largest = max(map(max, chain(*kinds.values())), default=0)
    if not all(kinds.values()) or largest >= (facts.vocabulary(config) or largest + 1):
        raise ToolError(f"the tokenizer of {checkpoint.source.name} does not belong to its weights")
    return {kind: [Row(ids, [1] * len(ids)) for ids in rows] for kind, rows in kinds.items()}


def _rows_after_cut(
    original: Checkpoint, cut: VocabularyCut, causal: bool, length: int | None, lenient: bool
) -> Kinds:
    """The cut's held-out rows and the built-in text. If `lenient`, the first may be missing."""
    kinds: Kinds = {}
    try:
        kinds[HELD_OUT] = cut.held_out(length)
    except ToolError as error:
        advice = f"{error}; give --data rows of the kind that it was cut for"
        if not lenient:
            raise ToolError(advice) from None
        console.warn(f"{advice}, since the built-in text may be of another")
    for kind, rows in built_in_rows(original, causal, length).items():
        longest = max(len(row.input_ids) for row in rows)
        kinds[kind] = cut.from_original(rows, longest if causal else length)
    return kinds


def only_reported(kinds: Iterable[str]) -> list[str]:
    """A vocabulary that was cut for one kind of text is not judged on the built-in kinds."""
    kinds = list(kinds)
    if HELD_OUT not in kinds:
        return []
    return [kind for kind in kinds if kind not in (HELD_OUT, "data")]


def _windows(
    tokenizer: ModelTokenizer, passages: Iterable[str], size: int, tokens: int
) -> Iterator[list[int]]:
    """The start of each passage, then what follows in each, until there are enough tokens."""
    before, after = tokenizer.single.specials
    step = max(1, size - len(before) - len(after))
    encoded = [tokenizer.encode(passage) for passage in passages]
    pieces = ([ids[at : at + step] for at in range(0, len(ids), step)] for ids in encoded)
    for piece in filter(None, chain(*zip_longest(*pieces))):
        if tokens > 0:
            yield (row := [*before, *piece, *after][:size])
            tokens -= len(row)


def _chats(tokenizer: ModelTokenizer, chats: list[list[str]], size: int) -> Iterator[list[int]]:
    if (template := load_template(tokenizer)) is None:
        return
    for turns in chats:
        roles = ("user", "assistant")
        messages = [{"role": roles[i % 2], "content": text} for i, text in enumerate(turns)]
        try:
            text = template.text(messages)
        except RejectedChat:  # a template for another job, such as ranking
            return
        # A long system prompt must not crowd the conversation out.
        opening = len(tokenizer.encode(text.partition(turns[0])[0])) if turns[0] in text else 0
        ids = tokenizer.encode(text)
        skipped = max(0, opening - size // 2)
        yield (ids[:1] + ids[1 + skipped :])[:size]
