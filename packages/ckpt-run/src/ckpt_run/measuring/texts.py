"""The rows that judge a model, by their kind of text."""

from __future__ import annotations

import sys
import tomllib
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from importlib.resources import files
from itertools import chain, zip_longest
from typing import TYPE_CHECKING, Any

from ckpt_run.abilities import LANGUAGES, Abilities, read_abilities
from ckpt_run.measuring import chats
from ckpt_run.measuring.fidelity import Fidelity, worst_of
from ckpt_run.measuring.scoring import scored, with_answers
from ckpt_run.measuring.vocabulary import VocabularyCut
from ckpt_run.model import facts
from ckpt_run.tokenizer.loading import ModelTokenizer, NoTokenizer, row_cutter
from manifest_common import Checkpoint, Row, ToolError
from manifest_common.artifacts.rows import Rows
from manifest_common.manifest import Input, find_manifest, read_manifest
from manifest_common.terminal import console

if TYPE_CHECKING:
    from ckpt_run.measuring.reference import Reference

# A kind with no rows is one that the model is for, and that could not be measured.
Kinds = dict[str, Sequence[Row]]

HELD_OUT, TOOLS = "held-out", "tools"
LEAST_TOKENS = 2048
_LEAST_OF_A_KIND = 512
# Rows of one length run as one batch. An encoder gives one figure for a row, so it gets more rows.
_TEXT_LENGTH, _CHAT_LENGTH, _ENCODER_LENGTH = 128, 160, 64
_LANGUAGE_LENGTH, _ENCODER_LANGUAGE_TOKENS = 160, 256


def standing_rows(
    original: Reference,
    cut: VocabularyCut | None,
    length: int | None,
    *,
    optional: bool = False,
    lenient: bool = False,
    lineage: Input | None = None,
) -> Kinds:
    """What judges where the user's rows do not. `length` is the most tokens that the model takes.

    If a cut's held-out rows are gone, `optional` gives nothing, and `lenient` the built-in text.
    """
    checkpoint, causal = original.checkpoint, original.task == "causal"
    if cut:
        try:
            return _rows_after_cut(checkpoint, cut, causal, length, lenient, lineage)
        except ToolError:
            if not optional:
                raise
            return {}
    try:
        return dict(built_in_rows(checkpoint, causal, length, lineage))
    except NoTokenizer:
        raise ToolError(
            f"{checkpoint.source.name} has no tokenizer for the built-in text; "
            "give rows with --data, unlike any that calibrated the model"
        ) from None


def given_rows(
    rows: Rows, original: Reference, cut: VocabularyCut | None, length: int | None
) -> Sequence[Row]:
    """Both sides get the same tokens: as many of each row as both take."""
    found = _shortened(rows, original, cut, length)
    if original.task == "causal":
        return with_answers(found)
    if any(row.answers for row in found):  # only a language model writes answers
        return [replace(row, answers=()) for row in found]
    return found


def _shortened(
    rows: Rows, original: Reference, cut: VocabularyCut | None, length: int | None
) -> Sequence[Row]:
    if cut:
        return cut.rows(rows, length)
    config = original.checkpoint.require_config()
    rows.require_model(facts.vocabulary(config))
    limit = min(filter(None, (length, facts.positions(config))), default=None)
    if limit is None or all(sum(row.attention_mask) <= limit for row in rows):
        return rows
    shorten = row_cutter(original.checkpoint.source, original.task == "causal")
    return [shorten(row, limit) for row in rows]


def built_in_rows(
    checkpoint: Checkpoint,
    causal: bool,
    length: int | None,
    lineage: Input | None = None,
    tokenizer: ModelTokenizer | None = None,
) -> dict[str, list[Row]]:
    """Prose, code, and what else the model is for. No row is longer than `length`.

    A large tokenizer takes seconds to load, so give the checkpoint's if it is at hand.
    """
    tokenizer, config = tokenizer or ModelTokenizer(checkpoint.source), checkpoint.require_config()
    folder = checkpoint.source.folder
    if lineage is None and find_manifest(folder):
        lineage = read_manifest(folder).as_input()
    abilities = read_abilities(tokenizer, lineage)
    longest = min(length or sys.maxsize, facts.positions(config) or sys.maxsize)
    special = _chat_kinds(tokenizer, abilities, longest) if causal else {}
    special |= _language_kinds(tokenizer, abilities, causal, longest)

    counted = sum(int(scored(row).sum()) for row in chain(*special.values()))
    share = max(_LEAST_OF_A_KIND, (LEAST_TOKENS + 1 - counted) // 2)
    size = min(longest, _TEXT_LENGTH if causal else _ENCODER_LENGTH)
    texts = _read("texts")
    kinds = {
        kind: list(_windows(tokenizer, texts[kind], size, share)) for kind in ("prose", "code")
    }
    rows = chain(*kinds.values(), *special.values())
    largest = max((max(row.input_ids) for row in rows), default=0)
    if not all(kinds.values()) or largest >= (facts.vocabulary(config) or largest + 1):
        raise ToolError(f"the tokenizer of {checkpoint.source.name} does not belong to its weights")
    return kinds | special


def _read(name: str) -> dict[str, Any]:
    return tomllib.loads(files(__package__).joinpath(f"{name}.toml").read_text("utf-8"))


def _chat_kinds(
    tokenizer: ModelTokenizer, abilities: Abilities, longest: int
) -> dict[str, list[Row]]:
    texts, size, kinds = _read("texts"), min(longest, _CHAT_LENGTH), {}
    if abilities.chat and (
        rows := chats.plain_rows(tokenizer, abilities.chat, texts["chat"], size)
    ):
        kinds["chat"] = rows
    if abilities.tools:
        kinds[TOOLS] = chats.tool_rows(tokenizer, abilities.tools, _read("tools")["tool"], longest)
    if abilities.chat and abilities.thinking:
        kinds["thinking"] = chats.thinking_rows(tokenizer, abilities.chat, texts["thinking"], size)
    return kinds


def _language_kinds(
    tokenizer: ModelTokenizer, abilities: Abilities, causal: bool, longest: int
) -> dict[str, list[Row]]:
    """A language model reads the passages as one row, since each call reads all of its weights."""
    texts, kinds = _read("languages"), {}
    for code in abilities.languages:
        if causal:
            size = min(longest, _LANGUAGE_LENGTH)
            rows = _windows(tokenizer, ["\n\n".join(texts[code])], size, _LANGUAGE_LENGTH)
        else:
            size = min(longest, _ENCODER_LENGTH)
            rows = _windows(tokenizer, texts[code], size, _ENCODER_LANGUAGE_TOKENS)
        kinds[LANGUAGES[code][0]] = list(rows)
    return kinds


def _rows_after_cut(
    original: Checkpoint,
    cut: VocabularyCut,
    causal: bool,
    length: int | None,
    lenient: bool,
    lineage: Input | None,
) -> Kinds:
    """The cut's held-out rows and the built-in text. If `lenient`, the first may be missing."""
    kinds: Kinds = {}
    try:
        kinds[HELD_OUT] = cut.held_out(length)
    except ToolError as error:
        advice = f"{error}; give --data rows of the kind that it was cut for"
        if not lenient:
            raise type(error)(advice) from None
        console.warn(f"{advice}, since the built-in text may be of another")
    for kind, rows in built_in_rows(original, causal, length, lineage, cut.original).items():
        longest = max((len(row.input_ids) for row in rows), default=None)
        respelled = cut.from_original(rows, longest if causal and kind != TOOLS else length)
        kinds[kind] = [row for row in respelled if scored(row).any()]
    return kinds


def overall(kinds: Kinds, measure: Callable[[str], Fidelity]) -> Fidelity:
    """A vocabulary that was cut for one kind of text is not judged on the built-in kinds."""
    found = {kind: measure(kind) for kind, rows in kinds.items() if rows}
    reported = [kind for kind in found if kind not in (HELD_OUT, "data")]
    left_out = [kind for kind in kinds if kind not in found]
    return worst_of(found, reported if HELD_OUT in kinds else (), left_out)


def _windows(
    tokenizer: ModelTokenizer, passages: Iterable[str], size: int, tokens: int
) -> Iterator[Row]:
    """The start of each passage, then what follows in each, until there are enough tokens."""
    before, after = tokenizer.single.specials
    step = max(1, size - len(before) - len(after))
    encoded = [tokenizer.encode(passage) for passage in passages]
    pieces = ([ids[at : at + step] for at in range(0, len(ids), step)] for ids in encoded)
    for piece in filter(None, chain(*zip_longest(*pieces))):
        if tokens > 0:
            ids = [*before, *piece, *after][:size]
            yield Row(ids, [1] * len(ids))
            tokens -= len(ids)
