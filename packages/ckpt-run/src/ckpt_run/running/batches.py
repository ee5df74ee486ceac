"""Turn rows of token ids into batches that a model takes without padding."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ckpt_run.model import facts
from ckpt_run.model.fingerprint import tokenizer_fingerprint
from manifest_common import Checkpoint, Row, ToolError
from manifest_common.artifacts.rows import Rows

Inputs = dict[str, Tensor]

BATCH_TOKENS = 1024


def require_token_input(model: Any) -> None:
    if model.config.is_encoder_decoder or model.main_input_name != "input_ids":
        raise ToolError(f"{type(model).__name__} does not run on token ids alone")


def require_rows_fit(rows: Rows, checkpoint: Checkpoint, model: Any) -> None:
    """Refuse a model that does not run on token ids alone, or rows that are not this model's."""
    require_token_input(model)
    config = model.config.to_dict()
    rows.require_model(facts.vocabulary(config), tokenizer_fingerprint(checkpoint.source.folder))
    limit, longest = facts.positions(config), max(sum(row.attention_mask) for row in rows)
    if limit and limit < longest:
        raise ToolError(
            f"{rows.name} has a row of {longest:,} tokens, and the model has {limit:,} positions; "
            "rebuild the rows with a smaller --seq-len"
        )


def group_rows(rows: Sequence[Row], max_tokens: int = BATCH_TOKENS) -> list[list[int]]:
    """Row numbers, by length. Padding would leak into statistics and recurrent states."""
    by_length: dict[int, list[int]] = defaultdict(list)
    for index, row in enumerate(rows):
        by_length[sum(row.attention_mask)].append(index)
    groups = []
    for length, alike in by_length.items():
        size = max(1, max_tokens // length)
        groups += [alike[start : start + size] for start in range(0, len(alike), size)]
    return groups


def model_inputs(rows: Sequence[Row], group: Sequence[int], model: Any) -> Inputs:
    chosen = [rows[index].unpadded() for index in group]
    columns = {"input_ids": [row.input_ids for row in chosen]}
    # A decoder would read token types as words (GPT-2) or as image markers (Gemma 3).
    if getattr(model.config, "type_vocab_size", 0) > 1:
        columns["token_type_ids"] = [r.token_type_ids or [0] * len(r.input_ids) for r in chosen]
    return {key: torch.tensor(ids, device=model.device) for key, ids in columns.items()}
