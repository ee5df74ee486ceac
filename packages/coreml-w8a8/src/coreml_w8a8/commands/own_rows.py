"""Calibration rows for a language model that was given none: its checkpoint writes them."""

from __future__ import annotations

from typing import TYPE_CHECKING

from ckpt_run.model import facts
from ckpt_run.options import SEQ_LEN
from manifest_common import ToolError, UsageError
from manifest_common.artifacts.rows import Rows
from manifest_common.errors import require_extra
from manifest_common.manifest import Input

if TYPE_CHECKING:
    from coreml_w8a8.planning.source import Source

_ADVICE = "give --calib, or use --recipe weights-only, which needs no data"


def own_rows(described: Input, source: Source, device: str) -> Rows:
    """`described` is the package with its lineage."""
    from ckpt_run.measuring.lineage import nearest_checkpoint
    from ckpt_run.sampling.rows import sample_rows
    from ckpt_run.tokenizer.loading import ModelTokenizer

    layout = source.layout
    if not (layout and layout.is_language_model):
        raise UsageError(f"{_ADVICE}; only a causal language model can write its own rows")
    try:
        require_extra("coreml-w8a8", "convert", "that", "transformers")
        author = nearest_checkpoint(described)
        ModelTokenizer(author.source)
    except ToolError as error:
        raise UsageError(
            f"{_ADVICE}; {source.package.name} cannot have its own rows written: {error}"
        ) from None
    length = min(SEQ_LEN, layout.context, facts.positions(author.require_config()) or SEQ_LEN)
    return sample_rows(author, seq_len=length, device=device)
