"""Turn rows of token ids into batches that a model takes without padding."""

from collections import defaultdict
from typing import Any

import torch
from torch import Tensor

from manifest_common import Checkpoint, Row, ToolError
from manifest_common.artifacts.rows import Rows
from manifest_common.model.fingerprint import tokenizer_fingerprint

Batch = dict[str, Tensor]


def require_rows_fit(rows: Rows, checkpoint: Checkpoint, model: Any) -> None:
    """Refuse a model that does not run on token ids alone, or rows that are not this model's."""
    if model.config.is_encoder_decoder or model.main_input_name != "input_ids":
        raise ToolError(
            f"{type(model).__name__} does not run on token ids alone, so it cannot use {rows.name}"
        )
    config = model.config.get_text_config()
    fingerprint = tokenizer_fingerprint(checkpoint.source.folder)
    rows.require_model(getattr(config, "vocab_size", None), fingerprint)
    limit = getattr(config, "max_position_embeddings", None)
    longest = max(sum(row.attention_mask) for row in rows)
    if limit and 0 < limit < longest:
        raise ToolError(
            f"{rows.name} has a row of {longest:,} tokens, and the model has {limit:,} positions; "
            "rebuild the rows with a smaller --seq-len"
        )


def make_batches(rows: Rows, max_tokens: int, device: torch.device, model: Any) -> list[Batch]:
    """Batches of rows of equal length. Padding would leak into statistics and recurrent states."""
    segments = getattr(model.config, "type_vocab_size", 0) > 1
    by_length: dict[int, list[Row]] = defaultdict(list)
    for row in map(Row.unpadded, rows):
        by_length[len(row.input_ids)].append(row)
    batches = []
    for length, alike in by_length.items():
        size = max(1, max_tokens // length)
        for start in range(0, len(alike), size):
            part = alike[start : start + size]
            columns = {"input_ids": [row.input_ids for row in part]}
            if segments:
                columns["token_type_ids"] = [row.token_type_ids or [0] * length for row in part]
            batches.append({key: torch.tensor(ids, device=device) for key, ids in columns.items()})
    return batches
