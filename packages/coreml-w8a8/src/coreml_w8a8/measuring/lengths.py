"""Run rows at a chosen one of an encoder's lengths, and not at the shortest that holds them."""

from __future__ import annotations

from dataclasses import replace

from coreml_run import InputError, TokenLayout
from manifest_common import Row


def layouts_by_length(layout: TokenLayout) -> dict[int, TokenLayout]:
    """For each length in rising order, the layout that cuts or pads every row to it."""
    ids = layout.features["ids"]
    return {
        shape[-1]: replace(
            layout,
            context=min(shape[-1], layout.context),
            features={**layout.features, "ids": replace(ids, shapes=(shape,))},
        )
        for shape in sorted(ids.shapes or [ids.shape], key=lambda shape: shape[-1])
    }


def shortened(row: Row, layout: TokenLayout) -> Row:
    """An unpadded row, cut as its tokenizer would. Its start will do where that is not known."""
    try:
        return layout.fit(row)
    except InputError:
        kept = slice(layout.context)
        types = row.token_type_ids and row.token_type_ids[kept]
        return Row(row.input_ids[kept], row.attention_mask[kept], types)
