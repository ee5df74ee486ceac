"""The token rows that export measures activations on, and checks the package on."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from importlib.resources import files
from itertools import cycle, islice

from tokenizers import Tokenizer

from coreml_export_llm.options import MIN_CONTEXT
from coreml_export_llm.source.architecture import Architecture
from manifest_common import ToolError
from manifest_common.artifacts.rows import Rows
from manifest_common.terminal import console

MAX_VERIFY_ROWS = 64
_VERIFY_TOKENS = 256
_PAST_THRESHOLD = 32
_MAX_THRESHOLD = 1024  # attention over a longer row would take most of the check's time
_PROBE_TOKENS = 48


def built_in_row(tokenizer: Tokenizer, width: int, length: int) -> list[int]:
    """``sample.txt`` (model-written) with the tokenizer's BOS, repeated if it is too short."""
    encoding = tokenizer.encode(files(__package__).joinpath("sample.txt").read_text("utf-8"))
    if not encoding.ids or max(encoding.ids) >= width:
        raise ToolError(
            f"the tokenizer does not belong to this model: it gives no ids, or ids past the "
            f"model's vocab_size of {width:,}"
        )
    return list(islice(cycle(encoding.ids), length))


def probe_rows(
    tokenizer: Tokenizer, width: int, context: int, given: Iterable[Rows]
) -> Iterator[list[int]]:
    """A few built-in tokens, since most peaks are on the first and on delimiters. Then all rows."""
    yield built_in_row(tokenizer, width, min(_PROBE_TOKENS, context))
    for rows in given:
        for row in console.track(rows, "Measuring activations"):
            yield row.unpadded().input_ids


def thresholds(arch: Architecture, context: int) -> list[int]:
    """The lengths within the context past which a sliding window or RoPE changes attention."""
    lengths = {arch.rope_switch(context), *(layer.window for layer in arch.attention_layers)}
    lengths |= {layer.rope.period for layer in arch.attention_layers if layer.rope}
    return sorted(length for length in lengths if length and length < context)


def verification_rows(
    tokenizer: Tokenizer, arch: Architecture, context: int, tokens: int | None, data: Rows | None
) -> list[list[int]]:
    rows = [] if data is None else _some(data, MAX_VERIFY_ROWS, min(tokens or context, context))
    if all(len(row) < MIN_CONTEXT for row in rows):  # too short to check decoding on
        past = (n + _PAST_THRESHOLD for n in thresholds(arch, context) if n <= _MAX_THRESHOLD)
        length = tokens or max([_VERIFY_TOKENS, *past])
        rows.append(built_in_row(tokenizer, arch.vocab, min(length, context)))
    return rows


def spread(size: int, count: int) -> list[int]:
    """Up to ``count`` row numbers, evenly spaced, since files are often sorted."""
    count = min(count, size)
    return [i * size // count for i in range(count)]


def _some(rows: Rows, count: int, length: int) -> list[list[int]]:
    return [rows[index].unpadded().input_ids[:length] for index in spread(len(rows), count)]
