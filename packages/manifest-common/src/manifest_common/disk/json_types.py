"""Checking the types in parsed JSON against a table, so that a wrong one is named."""

from typing import Any

ANY_KEY = "*"

_NAMES = {
    bool: "true or false",
    int: "a whole number",
    float: "a number",
    str: "a string",
    list: "a list",
    dict: "an object",
}
_PLURALS = {int: "whole numbers", float: "numbers", str: "names"}


def wrong_type(record: dict[str, Any], table: dict[str, Any]) -> tuple[str, str] | None:
    """The first field of `record` that has a wrong type, and the right one in words.

    A table's value is a type, `[type]` for a list of them, a tuple of alternatives, or the table
    of an inner object. A field may be absent or null, and one that the table lacks may be anything.
    """
    for key, value in record.items():
        wanted = table.get(key, table.get(ANY_KEY))
        if wanted is None or value is None:
            continue
        if not _fits(value, wanted):
            return key, _in_words(wanted)
        if isinstance(wanted, dict) and (inner := wrong_type(value, wanted)):
            return f"{key}.{inner[0]}", inner[1]
    return None


def _fits(value: object, wanted: Any) -> bool:
    if isinstance(wanted, tuple):
        return any(_fits(value, choice) for choice in wanted)
    if isinstance(wanted, list):
        return isinstance(value, list) and all(_fits(item, wanted[0]) for item in value)
    if wanted is float and type(value) is int:
        return value.bit_length() < 1024  # a larger one overflows a float
    return type(value) is (dict if isinstance(wanted, dict) else wanted)


def _in_words(wanted: Any) -> str:
    if isinstance(wanted, tuple):
        return " or ".join(map(_in_words, wanted))
    if isinstance(wanted, list):
        return f"a list of {_PLURALS[wanted[0]]}"
    return _NAMES[dict if isinstance(wanted, dict) else wanted]
