"""Restate a `tokenizer.json` so that swift-transformers gives the ids that Python gives.

That library, as of 1.3.3, carries out some steps otherwise. Each rewrite says the same in steps
that both read alike, and is kept only if Python's ids stay as they were.

A `Metaspace` that does not split, and prepends only to a text's first part, cannot be restated.
Only the bundle's Swift package mends that one.
"""

import copy
import functools
import json
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from tokenizers import Tokenizer, normalizers

Rules = dict[str, Any]
Step = dict[str, Any]

ACCENTS = r"[\x{300}-"  # how the pattern that stands for `StripAccents` begins
SECOND_SPACE = r"\A (?![^ ])"  # a prepended space that the text did not need
_TILDE = "\N{FULLWIDTH TILDE}"
_LISTS = {
    "normalizer": "normalizers",
    "pre_tokenizer": "pretokenizers",
    "post_processor": "processors",
    "decoder": "decoders",
}
_SWEPT = [chr(code) for code in (*range(0x3100), *range(0xFE00, 0x10000))]
_HARD_TEXTS = (
    "",
    " ",
    "  two spaces, and one after ",
    "▁marked ▁▁ as in SentencePiece",
    "\tA tab\nand lines\r\n\n  indented",
    "Where's my café order, no. 42? It's ``late''!",
    "cafe\u0301 NAÏVE Ångström İstanbul Straße ΟΔΟΣ",
    "trans\u00adfer \ufeffWhere \u200ecard a\u200db \ue000 \ufffd",
    "½ of 3.50 is 1¾, x² ٣٤ Ⅻ 12345 a1b2 1\ufe0f\u20e3",
    f"{_TILDE}ありがとう{_TILDE}{_TILDE} |{_TILDE}| 你好，世界{_TILDE}",  # noqa: RUF001
    "한국어 हिन्दी ภาษาไทย العَرَبِيَّة Русский й",
    "👩‍👩‍👧 🇪🇸 👍🏽 𝒳",  # noqa: RUF001
    *("a".join(_SWEPT[at : at + 16]) for at in range(0, len(_SWEPT), 16)),
)


def restated(rules: Rules, original: Tokenizer) -> Rules:
    """`rules`, which are `original`'s, with each rewrite that changes no id of the hard texts."""
    if not (needed := list(_needed(rules).values())):
        return rules
    texts = [*_HARD_TEXTS, *_around_added_tokens(rules)]
    wanted = _ids(original, texts)

    def keeps_ids(changed: Rules) -> bool:
        loaded = Tokenizer.from_str(json.dumps(changed))
        loaded.encode_special_tokens = original.encode_special_tokens
        return _ids(loaded, texts) == wanted

    # Loading a large vocabulary is slow, so all are first tried at once.
    if keeps_ids(changed := _with(rules, *needed)):
        return changed
    for rewrite in needed:
        if keeps_ids(changed := _with(rules, rewrite)):
            rules = changed
    return rules


def still_different(rules: Rules) -> list[str]:
    """The kinds of text on which Swift may give other ids, since their rewrite was left out."""
    return list(_needed(rules))


def steps(rules: Mapping[str, Any], stage: str) -> list[Step]:
    """Those of one stage, such as the `normalizer`, in order."""
    step = rules.get(stage)
    if step and step["type"] == "Sequence":
        return [inner for each in step[_LISTS[stage]] for inner in steps({stage: each}, stage)]
    return [step] if step else []


def _needed(rules: Rules) -> dict[str, Callable[[Rules], None]]:
    return {name: rewrite for name, rewrite in _REWRITES.items() if _with(rules, rewrite) != rules}


def _with(rules: Rules, *rewrites: Callable[[Rules], None]) -> Rules:
    changed = {key: v if key == "model" else copy.deepcopy(v) for key, v in rules.items()}
    for rewrite in rewrites:
        rewrite(changed)
    return changed


def _ids(tokenizer: Tokenizer, texts: list[str]) -> list[list[int] | None]:
    found: list[list[int] | None] = []
    for text in texts:
        try:
            found.append(tokenizer.encode(text).ids)
        except Exception:  # all that it raises, where it has no token for unknown text
            found.append(None)
    return found


def _around_added_tokens(rules: Rules) -> Iterator[str]:
    """Text is cut at these before or after it is normalized, as each token's flags say."""
    for token in rules["added_tokens"][:300]:
        yield "{0}a {0} b{0}{0}, {1}".format(token["content"], token["content"].swapcase())


def _set(rules: Rules, stage: str, changed: list[Step]) -> None:
    if changed != steps(rules, stage):
        rules[stage] = {"type": "Sequence", _LISTS[stage]: changed}


def _swap(rules: Rules, stage: str, kind: str, others: Callable[[Step], list[Step]]) -> None:
    changed = (others(step) if step["type"] == kind else [step] for step in steps(rules, stage))
    _set(rules, stage, [step for group in changed for step in group])


def _replace(pattern: str, content: str = "") -> Step:
    return {"type": "Replace", "pattern": {"Regex": pattern}, "content": content}


def _prefix_space(rules: Rules) -> None:
    """Swift puts the space before every piece, and not only the first."""
    for step in steps(rules, "pre_tokenizer"):
        if step["type"] == "ByteLevel" and step["add_prefix_space"] and step.get("use_regex", True):
            step["add_prefix_space"] = False
            _prepend_space(rules)


def _unsplit_spaces(rules: Rules) -> None:
    """Swift's `Metaspace` always splits. No other step can prepend to a text's first part alone."""
    step, *others = steps(rules, "pre_tokenizer") or [{}]
    if step.get("type") == "Metaspace" and not step.get("split", True) and not others:
        rules["pre_tokenizer"] = None
        _append(rules, _replace(rf"\x{{{ord(step['replacement']):X}}}", " "))
        if step["prepend_scheme"] != "never":
            _prepend_space(rules)
        _append(rules, _replace(" ", step["replacement"]))


def _prepend_space(rules: Rules) -> None:
    _append(rules, {"type": "Prepend", "prepend": " "}, _replace(SECOND_SPACE))
    for token in rules["added_tokens"]:
        token["normalized"] = False  # or it would be sought with a space before it


def _append(rules: Rules, *last: Step) -> None:
    _set(rules, "normalizer", [*steps(rules, "normalizer"), *last])


def _accents(rules: Rules) -> None:
    """Swift runs NFKC for `StripAccents`."""
    _swap(rules, "normalizer", "StripAccents", lambda _: [_replace(_removed_by("StripAccents"))])


def _invisible_characters(rules: Rules) -> None:
    """Swift's `BertNormalizer` removes none."""

    def cleaned(step: Step) -> list[Step]:
        removal = _replace(_removed_by("BertNormalizer") + r"|\p{Co}")
        done = removal in steps(rules, "normalizer") or not step["clean_text"]
        return [step] if done else [removal, step]

    _swap(rules, "normalizer", "BertNormalizer", cleaned)


def _numerals(rules: Rules) -> None:
    """Swift's `Digits` knows only decimal digits."""

    def split(step: Step) -> list[Step]:
        pattern = {"Regex": r"\p{N}" if step["individual_digits"] else r"\p{N}+"}
        return [{"type": "Split", "pattern": pattern, "behavior": "Isolated", "invert": False}]

    _swap(rules, "pre_tokenizer", "Digits", split)


def _tilde(rules: Rules) -> None:
    """Swift's `Precompiled` drops one that has no text on either side."""
    wrap, unwrap = _replace(_TILDE, f"|{_TILDE}|"), _replace(rf"\|{_TILDE}\|", _TILDE)
    if wrap not in steps(rules, "normalizer"):
        _swap(rules, "normalizer", "Precompiled", lambda step: [wrap, step, unwrap])


@functools.cache
def _removed_by(kind: str) -> str:
    """A pattern for just the characters that a step removes.

    A category such as `\\p{M}` would not do, since each library has its own version of Unicode.
    """
    only_cleaning = normalizers.BertNormalizer(True, False, False, False)
    step = normalizers.StripAccents() if kind == "StripAccents" else only_cleaning
    planes = (*range(0xD800), *range(0xE000, 0x20000), *range(0xE0000, 0xE1000))
    codes = [code for code in planes if chr(code) != "|"]
    left = step.normalize_str("|".join(map(chr, codes))).split("|")
    gone = {code for code, text in zip(codes, left, strict=True) if not text}
    firsts = sorted(code for code in gone if code - 1 not in gone)
    lasts = sorted(code for code in gone if code + 1 not in gone)
    ranges = (rf"\x{{{a:X}}}-\x{{{b:X}}}" for a, b in zip(firsts, lasts, strict=True))
    return f"[{''.join(ranges)}]"


# By the kind of text that each mends.
_REWRITES: Mapping[str, Callable[[Rules], None]] = {
    "punctuation": _prefix_space,
    "runs of spaces": _unsplit_spaces,
    "accents": _accents,
    "invisible characters": _invisible_characters,
    "numerals such as ½": _numerals,
    "a fullwidth tilde": _tilde,
}
