"""Cutting a row that is longer than an encoder, as its tokenizer would have."""

from __future__ import annotations

import json
from itertools import groupby
from operator import index

from ckpt_run.tokenizer.framing import Frame, find_texts, kept_spans
from coreml_run.errors import PackageError
from coreml_run.mlpackage import metadata
from coreml_run.mlpackage.package import Package
from manifest_common.artifacts.rows import Row
from manifest_common.errors import InputError

Frames = tuple[Frame, Frame]
"""A tokenizer's special tokens for one text, and for a pair."""


def read_frames(package: Package) -> Frames | None:
    if not (text := package.metadata.get(metadata.SPECIAL_TOKENS)):
        return None
    try:
        record = json.loads(text)
        single, pair = (
            tuple([index(token) for token in ids] for ids in record[key])
            for key in ("single", "pair")
        )
        types = tuple(map(index, record["types"]))
        if (len(single), len(pair), len(types)) == (2, 3, 2):
            return Frame(single, (), types[:1]), Frame(pair, (), types)
    except (LookupError, RecursionError, TypeError, ValueError):
        pass
    raise PackageError(f"{package.name}: the metadata {metadata.SPECIAL_TOKENS} is damaged")


def cut_row(row: Row, length: int, side: str, frames: Frames | None) -> Row:
    """Shorten the text of an unpadded row, or the longer text of a pair first.

    Without `frames` the special tokens are read off the row: one opens it, one closes it, and the
    closing one also parts a pair, once as in BERT or twice as in RoBERTa.
    """
    texts = find_texts(row.input_ids, row.token_type_ids, *frames) if frames else _texts(row)
    special = len(row.input_ids) - sum(map(len, texts))
    if not texts or length - special < len(texts):
        raise InputError(
            f"a row of {len(row.input_ids):,} tokens cannot be cut to the package's {length:,}; "
            f"rebuild the rows with `calib-data build --seq-len {length}`"
        )
    spans = kept_spans([len(text) for text in texts], special, length, side)
    dropped = {
        i for text, span in zip(texts, spans, strict=True) for i in text if i not in text[span]
    }

    def cut(values: list[int]) -> list[int]:
        return [value for at, value in enumerate(values) if at not in dropped]

    return Row(cut(row.input_ids), [1] * length, row.token_type_ids and cut(row.token_type_ids))


def _texts(row: Row) -> list[range]:
    """Where each text lies; nowhere if the types show a pair whose frame is not understood."""
    ids, types = row.input_ids, row.token_type_ids
    inner = range(1, len(ids) - 1)
    separators = [at for at in inner if ids[at] == ids[-1]]
    segments = [len(list(run)) for _, run in groupby((types or [])[1:-1])]
    if len(segments) > 1:
        if len(segments) > 2 or segments[0] not in separators:
            return []
        # A text may spell the separator too, so the types say which one counts.
        separators = [segments[0]]
    elif not separators or separators != list(range(separators[0], separators[-1] + 1))[:2]:
        return [inner]
    return [range(1, separators[0]), range(separators[-1] + 1, inner.stop)]
