"""How a source is read."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

Format = Literal["text", "json", "csv", "tsv", "parquet", "arrow", "npz"]
TextUnit = Literal["line", "paragraph", "file"]


@dataclass(frozen=True, kw_only=True)
class ReadOptions:
    """Named as the flags of `calib-data build` are, since messages name them."""

    format: Format | None = None
    encoding: str | None = None
    text_unit: TextUnit = "line"
    config: str | None = None
    split: str = "train"
    pack: bool = False

    text_column: Sequence[str] = ()
    ignore_column: Sequence[str] = ()
    label_column: str | None = None
    stratify: Sequence[str] = ()
    template: str | None = None
    as_chat: bool = False
    clean: bool = False
