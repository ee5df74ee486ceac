"""The rows that a converted package is checked on, unless the user gives some."""

import numpy as np

from ckpt_run.tokenizer.loading import ModelTokenizer
from coreml_w8a8.encoders.conversion_plan import EncoderPlan
from manifest_common import Row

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
