"""Calibration rows, checked against the model and split before any framework is loaded."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from ckpt_prune.structure import quantized
from ckpt_prune.structure.anatomy import Anatomy
from ckpt_run.model import facts
from ckpt_run.model.facts import head_task
from ckpt_run.model.fingerprint import tokenizer_fingerprint
from ckpt_run.sampling.own_rows import OwnRows, plan_for_step
from manifest_common import Row
from manifest_common.artifacts.rows import Rows
from manifest_common.errors import ToolError, require_extra
from manifest_common.terminal import console

if TYPE_CHECKING:
    from ckpt_run.measuring.fidelity import Task

HELD_OUT_EVERY = 6
# Layer distances settle long before this many tokens.
RANKING_TOKENS = 4096


@dataclass(frozen=True)
class Split:
    """`fit` ranks and repairs; `held_out` only ever judges."""

    fit: list[Row]
    held_out: list[Row]

    @property
    def ranking(self) -> list[Row]:
        return self.fit[:: math.ceil(count_tokens(self.fit) / RANKING_TOKENS)]

    def fitting_also(self, rows: Sequence[Row]) -> "Split":
        known = {tuple(row.input_ids) for row in (*self.fit, *self.held_out)}
        fresh = [row for row in rows if tuple(row.input_ids) not in known]
        return Split([*self.fit, *fresh], self.held_out)


def judged_task(anatomy: Anatomy) -> "Task":
    """A model with a trained head is judged on its logits, and a bare encoder on its states."""
    named = (anatomy.config.get("architectures") or [""])[0]
    return head_task(named) or ("causal" if anatomy.is_generative else "hidden")


def _require_scorable(anatomy: Anatomy) -> None:
    require_extra("ckpt-prune", "score", "scoring layers", "torch", "transformers")
    if method := quantized.method(anatomy.checkpoint):
        raise ToolError(
            f"{anatomy.checkpoint.source.name} is quantized with {method}, so it can only be cut "
            "by position; to score it, prune the unquantized model, then quantize it"
        )


def plan_own_rows(anatomy: Anatomy, samples: int | None, has_calib: bool) -> OwnRows | None:
    _require_scorable(anatomy)
    from ckpt_run.running.skeleton import read_config

    read_config(anatomy.checkpoint)  # an unknown model is refused, and not left to --calib
    return plan_for_step(lambda: anatomy.checkpoint, samples, has_calib)


def usable_rows(anatomy: Anatomy, rows: Rows) -> list[Row]:
    """Return the distinct rows as this model takes them, or say why it cannot be scored."""
    _require_scorable(anatomy)
    if not anatomy.is_generative and not anatomy.config.get("architectures"):
        console.note("config.json names no `architectures`, so the model is judged as an encoder")
    fingerprint = tokenizer_fingerprint(anatomy.checkpoint.source.folder)
    rows.require_model(facts.vocabulary(anatomy.config), fingerprint)
    real = [row.unpadded() for row in rows]
    limit = facts.positions(anatomy.config)
    if limit and (too_long := sum(len(row.input_ids) > limit for row in real)):
        from ckpt_run.tokenizer.loading import row_cutter

        cut = row_cutter(anatomy.checkpoint.source, causal=judged_task(anatomy) == "causal")
        real = [cut(row, limit) for row in real]
        console.warn(f"{too_long} rows of {rows.name} are cut to the model's {limit} positions")
    # A repeated row could land on both sides of the split.
    distinct: dict[tuple[int, ...], Row] = {}
    for row in real:
        if len(row.input_ids) > 1:
            distinct.setdefault(tuple(row.input_ids), row)
    if not distinct:
        raise ToolError(f"{rows.name} has no row of two or more tokens")
    return list(distinct.values())


def split(rows: Sequence[Row], name: str) -> Split:
    """Hold out evenly spaced rows, so that sorted input is represented on both sides."""
    if len(rows) < 2:
        raise ToolError(f"{name} needs at least 2 different rows: one to fit and one to hold out")
    step = min(HELD_OUT_EVERY, len(rows))
    fit = [row for i, row in enumerate(rows) if (i + 1) % step]
    return Split(fit, list(rows[step - 1 :: step]))


def count_tokens(rows: Sequence[Row]) -> int:
    return sum(len(row.input_ids) for row in rows)
