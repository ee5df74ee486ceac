"""The token rows that export measures activations on, and checks the package on."""

from __future__ import annotations

from importlib.resources import files
from itertools import cycle, islice

from tokenizers import Tokenizer

from manifest_common import ToolError
from manifest_common.rows import Rows

DEFAULT_VERIFY_TOKENS = 256
MAX_VERIFY_ROWS = 64
_PROBE_TOKENS = 48
_MAX_CALIBRATION_ROWS, _MAX_CALIBRATION_TOKENS = 16, 256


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
    tokenizer: Tokenizer, width: int, context: int, calib: Rows | None
) -> list[list[int]]:
    """The largest activations sit on the first token and on delimiters, so a few tokens do."""
    if calib is None:
        return [built_in_row(tokenizer, width, min(_PROBE_TOKENS, context))]
    return _spread(calib, _MAX_CALIBRATION_ROWS, min(_MAX_CALIBRATION_TOKENS, context))


def verification_rows(
    tokenizer: Tokenizer, width: int, context: int, tokens: int | None, data: Rows | None
) -> list[list[int]]:
    if data is None:
        return [built_in_row(tokenizer, width, min(tokens or DEFAULT_VERIFY_TOKENS, context))]
    return _spread(data, MAX_VERIFY_ROWS, min(tokens or context, context))


def _spread(rows: Rows, count: int, length: int) -> list[list[int]]:
    """Evenly spaced, since files are often sorted."""
    count = min(count, len(rows))
    return [rows[i * len(rows) // count].unpadded().input_ids[:length] for i in range(count)]
