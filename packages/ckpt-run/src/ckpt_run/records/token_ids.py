"""Check ready-made token ids, and take their padding off."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ckpt_run.records.chats import from_cell
from ckpt_run.records.errors import BadRow
from manifest_common import ToolError
from manifest_common.artifacts.rows import ANSWER_SPANS, answer_spans

IdArray = NDArray[np.int32]


@dataclass(frozen=True, slots=True)
class ReadyIds:
    ids: IdArray
    type_ids: IdArray | None = None
    answers: tuple[tuple[int, int], ...] = ()


def ready_ids(
    ids: Any, mask: Any, type_ids: Any, vocab_size: int, spans: Any = None
) -> list[ReadyIds]:
    """One result for 1-D ids, and one a row for 2-D ids."""
    rows, batched = _rows(ids, "input_ids")
    masks = _masks(mask, len(rows), batched)
    types = [None] * len(rows) if type_ids is None else _rows(type_ids, "token_type_ids")[0]
    if not len(rows) == len(masks) == len(types):
        raise BadRow("input_ids and its mask or token_type_ids have different numbers of rows")
    found = [_row(*parts, vocab_size) for parts in zip(rows, masks, types, strict=True)]
    if spans is None:
        return found
    listed = _numbers(spans, ANSWER_SPANS, "iuf")
    each = listed.tolist() if listed.ndim == 3 else [listed.tolist()]
    if len(each) != len(found):
        raise BadRow(f"input_ids and {ANSWER_SPANS} have different numbers of rows")
    try:
        answers = [answer_spans(one, "the row") for one in each]
    except ToolError as error:
        raise BadRow(str(error)) from None
    return [replace(row, answers=one) for row, one in zip(found, answers, strict=True)]


def _rows(value: Any, name: str) -> tuple[list[Any], bool]:
    value = from_cell(value)
    if not isinstance(value, list | tuple):
        raise BadRow(f"{name} is not a list of whole numbers")
    batched = bool(value) and (isinstance(value[0], list | tuple) or np.ndim(value[0]) > 0)
    return (list(value) if batched else [value]), batched


def _masks(mask: Any, count: int, batched: bool) -> list[Any]:
    if mask is None:
        return [None] * count
    masks, nested = _rows(mask, "attention_mask")
    if nested and not batched:
        return [masks]  # [1, L], [L, L] or [1, 1, L, L] beside 1-D ids
    return masks * count if len(masks) == 1 else masks


def _numbers(value: Any, name: str, kinds: str) -> NDArray[Any]:
    value = from_cell(value)
    try:
        array = np.asarray(value)
    except ValueError:
        raise BadRow(f"{name} is ragged") from None
    # numpy reads a true among integers as 1.
    hides_bool = "b" not in kinds and array.ndim == 1 and bool in set(map(type, value))
    if array.dtype.kind not in kinds or hides_bool:
        raise BadRow(f"{name} holds something other than whole numbers")
    return array


def _whole(array: NDArray[Any], name: str, limit: int, beyond: str) -> IdArray:
    for wrong, problem in (
        (array != np.floor(array), "is not a whole number"),
        (array < 0, "is negative"),
        (array >= limit, beyond),
    ):
        if wrong.any():
            raise BadRow(f"{name}: {array[wrong][0]} {problem}")
    return array.astype(np.int32)


def _row(ids: Any, mask: Any, type_ids: Any, vocab_size: int) -> ReadyIds:
    array = _numbers(ids, "input_ids", "iuf")
    if array.ndim != 1:
        raise BadRow("input_ids must have one or two dimensions")
    keep = np.ones(len(array), bool) if mask is None else _kept(mask, len(array))
    beyond = f"is outside the vocabulary of {vocab_size:,}; were these made by another tokenizer?"
    checked = _whole(array[keep], "input_ids", vocab_size, beyond)
    if type_ids is None:
        return ReadyIds(checked)
    types = _numbers(type_ids, "token_type_ids", "iuf")
    if types.shape != array.shape:
        raise BadRow(f"{types.size} token_type_ids for {array.size} input_ids")
    return ReadyIds(checked, _whole(types[keep], "token_type_ids", 256, "is not a segment number"))


def _kept(mask: Any, length: int) -> NDArray[np.bool_]:
    """Which tokens are real, from a 0/1, boolean or additive mask of one row."""
    array = _numbers(mask, "attention_mask", "biuf")
    if array.ndim == 0 or array.shape[-1] != length:
        raise BadRow(f"an attention_mask of shape {list(array.shape)} for {length} input_ids")
    if not array.size:
        return np.zeros(length, bool)
    additive = array.min() < 0 or (array.ndim > 1 and array.dtype.kind == "f" and not array.any())
    if not ((array <= 0) if additive else np.isin(array, (0, 1))).all():
        raise BadRow("attention_mask must hold 0 and 1, or 0 and large negative numbers")
    visible = (array == (0 if additive else 1)).reshape(-1, length)  # [queries, keys]
    # transformers lets left padding attend to everything, which says nothing about the keys.
    if not visible[-1].all():
        visible = visible[~visible.all(axis=1)]
    kept: NDArray[np.bool_] = np.logical_or.reduce(visible, axis=0)
    return kept
