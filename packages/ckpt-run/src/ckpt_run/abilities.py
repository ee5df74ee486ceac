"""What a model is for: chat, tools, thinking and languages, as its template and its card say."""

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

from ckpt_run.tokenizer.chat import ChatTemplate, load_template
from ckpt_run.tokenizer.loading import ModelTokenizer
from manifest_common.manifest import Input

# By their two-letter code: the English name, and the other codes that cards use.
LANGUAGES = {
    "de": ("German", "deu", "ger"),
    "fr": ("French", "fra", "fre"),
    "es": ("Spanish", "spa"),
    "ru": ("Russian", "rus"),
    "zh": ("Chinese", "zho", "chi", "cmn"),
    "ja": ("Japanese", "jpn", "jp"),
    "ko": ("Korean", "kor"),
}


@dataclass(frozen=True)
class Abilities:
    """`tools` is the template for chats with tools, if one lists them. `thinking` is whether `chat`
    has a switch for it. `languages` are those keys of `LANGUAGES` that the card names."""

    chat: ChatTemplate | None
    tools: ChatTemplate | None
    thinking: bool
    languages: tuple[str, ...]


def read_abilities(tokenizer: ModelTokenizer, lineage: Input | None = None) -> Abilities:
    """Steps do not copy a card, so give the model's `lineage`, which records the earlier ones."""
    chat = load_template(tokenizer)
    tools = load_template(tokenizer, name="tool_use") or chat
    return Abilities(
        chat,
        tools if tools and tools.takes_tools else None,
        chat is not None and chat.has_thinking_switch,
        _languages(tokenizer, lineage),
    )


def _languages(tokenizer: ModelTokenizer, lineage: Input | None) -> tuple[str, ...]:
    """The nearest card that names any language decides, as a fine-tune may have fewer."""
    cards: list[Mapping[str, Sequence[str]]] = [tokenizer.source.card()]
    while lineage:
        cards.append(lineage.card or {})
        earlier = lineage.manifest.inputs if lineage.manifest else ()
        lineage = next((item for item in earlier if item.role in ("model", "base")), None)
    for card in cards:
        if tags := [*card.get("language", ()), *card.get("language_bcp47", ())]:
            return _codes(tags)
    return ()


def _codes(tags: Iterable[str]) -> tuple[str, ...]:
    """A tag may add a region or a script, as in `zh-CN` and `deu_Latn`."""
    named = {re.split("[-_]", tag.lower())[0] for tag in tags}
    return tuple(
        code for code, names in LANGUAGES.items() if named & {code, *map(str.lower, names)}
    )
