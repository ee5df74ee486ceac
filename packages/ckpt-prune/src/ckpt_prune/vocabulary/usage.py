"""What the user's rows, and the text that the model's own files add to them, need."""

import hashlib
import heapq
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from ckpt_run.model.text_settings import read_prompts, transformer_config
from ckpt_run.tokenizer.chat import RejectedChat, load_template
from ckpt_run.tokenizer.loading import ModelTokenizer
from manifest_common import Row

_HELD_OUT_SHARE = 10  # one row in so many
_HELD_OUT_ROWS, _HELD_OUT_TOKENS, _HELD_OUT_LENGTH = 256, 4096, 512


@dataclass
class Usage:
    tokens: Counter[int] = field(default_factory=Counter)
    characters: Counter[str] = field(default_factory=Counter)

    def add(self, row: Row, tokenizer: ModelTokenizer) -> None:
        self.tokens.update(row.input_ids)
        self.characters.update(tokenizer.backend.decode(row.input_ids))

    def __add__(self, other: "Usage") -> "Usage":
        return Usage(self.tokens + other.tokens, self.characters + other.characters)


@dataclass(frozen=True)
class Survey:
    """`others` leaves out the `held_out` rows, and every repeat of them."""

    whole: Usage
    others: Usage
    held_out: list[Row]


def survey(files: Sequence[Sequence[Row]], tokenizer: ModelTokenizer) -> Survey:
    """Rows are held out by their hash, so their order does not matter. Each file has its share."""
    chosen: dict[bytes, Row] = {}
    for rows in files:
        keys = {_key(row): number for number, row in enumerate(rows)}
        count = min(len(keys) // _HELD_OUT_SHARE, _HELD_OUT_ROWS // len(files))
        room = _HELD_OUT_TOKENS // len(files)
        for key in heapq.nsmallest(max(1, count), keys):
            chosen[key] = tokenizer.cut(rows[keys[key]], _HELD_OUT_LENGTH)
            room -= len(chosen[key].input_ids)
            if room <= 0:
                break
    others, held = Usage(), Usage()
    for rows in files:
        for row in rows:
            usage = held if _key(row) in chosen else others
            usage.add(row.unpadded(), tokenizer)
    return Survey(others + held, others, list(chosen.values()))


def _key(row: Row) -> bytes:
    return hashlib.blake2b(repr(row.unpadded().input_ids).encode(), digest_size=8).digest()


def written_ids(tokenizer: ModelTokenizer) -> set[int]:
    """The tokens of the chat templates' own words, and of sentence-transformers' prompts."""
    prompts = list(read_prompts(tokenizer.source).values())
    if transformer_config(tokenizer.source)[1].get("do_lower_case"):
        prompts = [prompt.lower() for prompt in prompts]
    texts = [*prompts, *_chats(tokenizer)]
    return {index for text in texts for index in tokenizer.encode(text)}


def _chats(tokenizer: ModelTokenizer) -> Iterator[str]:
    system, user, answer, result = (
        {"role": role, "content": "a"} for role in ("system", "user", "assistant", "tool")
    )
    function = {"name": "a", "description": "a", "parameters": {"type": "object", "properties": {}}}
    call = {"id": "a" * 9, "type": "function", "function": {"name": "a", "arguments": {"a": "a"}}}
    tools = [{"type": "function", "function": function}]
    calling = {"role": "assistant", "content": "", "tool_calls": [call]}
    chats: Iterable[tuple[list[Any], Any]] = (
        ([user], None),
        ([system, user], None),
        ([user, answer, user], None),
        ([user, answer | {"reasoning_content": "a"}], None),
        ([user], tools),
        ([system, user], tools),
        ([user, calling, result | {"tool_call_id": "a" * 9}], tools),
    )
    for name in ("default", "tool_use"):
        if template := load_template(tokenizer, name=name):
            for messages, offered in chats:
                with suppress(RejectedChat):  # a template need not know every role
                    yield template.text(
                        messages, messages[-1]["role"] != "assistant", tools=offered
                    )
