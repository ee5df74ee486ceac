"""What a set of rows says about the text that it lacks, for the steps that need all of it."""

from collections.abc import Mapping
from typing import Any

from manifest_common.artifacts.rows import KIND, Rows
from manifest_common.manifest import Input

# Each is a key of every row. They are booleans, since a padding collator cannot batch a string.
SAMPLED, FILTERED, TRUNCATED, REARRANGED = "sampled", "filtered", "truncated", "rearranged"
MARKS = (SAMPLED, FILTERED, TRUNCATED, REARRANGED)

_UNSAMPLED = ("not_sampled", "in_holdout", "in_calibration", "related")
_NOTHING_NEW = ("empty", "too_short", "duplicate", "duplicate_tokens")
_FAULTS = {
    SAMPLED: "hold only a sample of the records",
    FILTERED: "lack the records that a filter dropped",
    TRUNCATED: "lack the ends of long texts",
    REARRANGED: "are not one for each record, in order",
}
_FLAGS = {
    SAMPLED: "with --samples all, and no --max-records or --holdout",
    FILTERED: "with no --exclude, --min-length or --skip-invalid",
    TRUNCATED: "with --pack --keep-tail, or a --seq-len that every text fits",
    REARRANGED: "with --keep-duplicates, and no --pack or --order",
}


def marks_from_counts(results: Mapping[str, Any], options: Mapping[str, Any]) -> set[str]:
    """The marks that follow from the `results` and `options` of `calib-data build`."""
    dropped, left_out = results.get("dropped", {}), results.get("tokens_left_out", {})
    marks = set(results.get("marks", ()))
    if any(map(dropped.get, _UNSAMPLED)) or left_out.get("not_sampled"):
        marks.add(SAMPLED)
    most = options.get("max_records")
    if most and any(source["read"] >= most for source in results["sources"]):
        marks.add(SAMPLED)
    if dropped.get("excluded") or dropped.get("invalid"):
        marks.add(FILTERED)
    # At a least length of 1, a record that is too short has no token to lose.
    if dropped.get("too_short") and options.get("min_length", 1) > 1:
        marks.add(FILTERED)
    if left_out.get("truncated") or left_out.get("tail"):
        marks.add(TRUNCATED)
    reshaped = options.get("pack") or options.get("order", "read") != "read"
    if reshaped or any(map(dropped.get, _NOTHING_NEW)):
        marks.add(REARRANGED)
    return marks


def marks_of(source: Input, rows: Rows | None = None) -> set[str]:
    """From the rows' own keys, and from the manifest: an `.npz` or an older file has only that."""
    marks = rows.true_keys.intersection(MARKS) if rows else set()
    if (made := source.manifest) and made.kind == KIND:
        marks |= marks_from_counts(made.results, made.options)
    return marks


def fault(marks: set[str]) -> str:
    """What is wrong with such rows, to follow "the rows"."""
    return ", and ".join(_FAULTS[mark] for mark in MARKS if mark in marks)


def how_to_rebuild(marks: set[str]) -> str:
    flags = "; and ".join(_FLAGS[mark] for mark in MARKS if mark in marks)
    return f"run `calib-data build` on the text {flags}"
