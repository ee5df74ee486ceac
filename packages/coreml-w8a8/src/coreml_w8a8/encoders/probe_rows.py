"""The rows that a model is measured on, and that its package is checked on by default."""

from collections.abc import Iterable, Sequence

import numpy as np

from ckpt_run.tokenizer.loading import ModelTokenizer
from coreml_w8a8.encoders.conversion_plan import EncoderPlan
from manifest_common import Row, ToolError
from manifest_common.artifacts.rows import Rows

_PROBED_TOKENS = 64

# Model-written.
_TEXTS = (
    ("Thanks!",),
    ("My new card still has not arrived, and I ordered it 12 days ago.",),
    ("Maria Okafor left Lisbon in March to join a small observatory in Chile.",),
    ("The plot drags, but the last twenty minutes are a quiet delight.",),
    ("How long should rice rest?", "Leave the pot covered for ten minutes, off the heat."),
    ("Who repaired the bridge?", "Tides are caused by the pull of the Moon and the Sun."),
)


def probe_rows(
    tokenizer: ModelTokenizer | None, plan: EncoderPlan, size: int, pad: int | None
) -> list[Row]:
    """Short texts and pairs, then random ids that reach the last position and token type."""
    rows, random = [], np.random.default_rng(0)
    if tokenizer:
        encode = tokenizer.backend.encode
        rows = [Row(e.ids, e.attention_mask, e.type_ids) for e in (encode(*t) for t in _TEXTS)]
    vocabulary = np.setdiff1d(np.arange(size), [pad or 0])
    for length in (plan.lengths[-1] // 2, plan.lengths[-1]):
        types = np.arange(length) * max(plan.token_types, 1) // length
        rows.append(Row(random.choice(vocabulary, length).tolist(), [1] * length, types.tolist()))
    return [row for row in rows if row.input_ids and max(row.input_ids) < size]


def rows_to_measure(plan: EncoderPlan, probes: Sequence[Row], given: Iterable[Rows]) -> list[Row]:
    """The start of each probe, and every token of the user's rows: a rare one may peak alone."""
    longest = plan.lengths[-1]
    pieces = [_piece(row, 0, min(_PROBED_TOKENS, longest)) for row in probes]
    for rows in given:
        for row in map(Row.unpadded, rows):
            if plan.token_types > 1 and max(row.token_type_ids or [0]) >= plan.token_types:
                raise ToolError(
                    f"{rows.name} has token_type_ids past the model's {plan.token_types} types"
                )
            starts = range(0, len(row.input_ids), longest)
            pieces += [_piece(row, start, start + longest) for start in starts]
    return pieces


def _piece(row: Row, start: int, stop: int) -> Row:
    types = row.token_type_ids and row.token_type_ids[start:stop]
    return Row(row.input_ids[start:stop], row.attention_mask[start:stop], types)
