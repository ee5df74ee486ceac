"""Calibration rows, checked against the model and split before any framework is loaded."""

from collections.abc import Sequence
from dataclasses import dataclass

from ckpt_prune.structure import quantized
from ckpt_prune.structure.anatomy import Anatomy
from ckpt_prune.structure.shapes import size_of
from manifest_common.artifacts.rows import Rows
from manifest_common.errors import ToolError, require_extra
from manifest_common.model.fingerprint import tokenizer_fingerprint
from manifest_common.terminal import console

Tokens = dict[str, list[int]]

HELD_OUT_EVERY = 6
# Layer distances settle long before this many tokens.
RANKING_TOKENS = 4096
# These number their positions on from the padding id.
_POSITIONS_FROM_TWO = ("camembert", "mpnet", "roberta", "xlm-roberta")


@dataclass(frozen=True)
class Split:
    """`fit` ranks and repairs; `ranking` is a part of it; `held_out` only ever judges."""

    fit: list[Tokens]
    ranking: list[Tokens]
    held_out: list[Tokens]


def usable_rows(anatomy: Anatomy, rows: Rows) -> list[Tokens]:
    """Return the distinct rows as this model takes them, or say why it cannot be scored."""
    require_extra("ckpt-prune", "score", "scoring layers", "torch", "transformers")
    if method := quantized.method(anatomy.checkpoint):
        raise ToolError(
            f"{anatomy.checkpoint.source.name} is quantized with {method}, so it can only be cut "
            "by position; to use --calib, prune the unquantized model, then quantize it"
        )
    if not anatomy.is_generative and not anatomy.config.get("architectures"):
        console.note("config.json names no `architectures`, so the model is judged as an encoder")
    table = anatomy.token_table
    vocabulary = table.shape[0] if table and table.shape else None
    rows.require_model(vocabulary, tokenizer_fingerprint(anatomy.checkpoint.source.folder))
    limit = size_of(anatomy.text_config, "max_position_embeddings", "n_positions")
    if limit and anatomy.family in _POSITIONS_FROM_TWO:
        limit -= 2
    # A repeated row could land on both sides of the split.
    distinct: dict[tuple[int, ...], Tokens] = {}
    too_long = 0
    for row in (row.unpadded() for row in rows):
        ids = row.input_ids[:limit]
        too_long += len(ids) < len(row.input_ids)
        if len(ids) > 1:
            types = (row.token_type_ids or [])[:limit]
            extra = {"token_type_ids": types + [0] * (len(ids) - len(types))}
            distinct.setdefault(tuple(ids), {"input_ids": ids} | extra)
    if too_long:
        console.warn(f"{too_long} rows of {rows.name} are cut to the model's {limit} positions")
    if not distinct:
        raise ToolError(f"{rows.name} has no row of two or more tokens")
    return list(distinct.values())


def split(rows: Sequence[Tokens], name: str) -> Split:
    """Hold out evenly spaced rows, so that sorted input is represented on both sides."""
    if len(rows) < 2:
        raise ToolError(f"{name} needs at least 2 different rows: one to fit and one to hold out")
    step = min(HELD_OUT_EVERY, len(rows))
    fit = [row for i, row in enumerate(rows) if (i + 1) % step]
    stride = -(-count_tokens(fit) // RANKING_TOKENS)
    return Split(fit, fit[::stride], list(rows[step - 1 :: step]))


def count_tokens(rows: Sequence[Tokens]) -> int:
    return sum(len(row["input_ids"]) for row in rows)
