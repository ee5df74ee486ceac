"""How a source is read."""

import codecs
import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Literal, get_args

from manifest_common import UsageError

Format = Literal["text", "json", "csv", "tsv", "parquet", "arrow", "npz"]
TextUnit = Literal["line", "paragraph", "file"]

_NEEDS = {
    "format": "files and pipes",
    "encoding": "text, JSON and tables",
    "text_unit": "plain text files, and --format text reads any file as one",
    "config": "hf: sources that name no config",
    "split": "hf: sources that name no split, and saved DatasetDicts",
    "text_column": "rows with columns, and --format csv reads a text file as a table",
    "template": "rows with columns, and a line of a text file is {text}",
    "as_chat": "text, not token ids",
    "clean": "text, not token ids",
}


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

    every_record: bool = False
    """Each record is to be answered in its place, so a blank line among texts is one too."""
    tool: str = "calib-data"
    """Whose `datasets` extra to ask for."""

    def __post_init__(self) -> None:
        # A lone string is a Sequence too, and would be taken letter by letter.
        for name in ("text_column", "ignore_column", "stratify"):
            value = getattr(self, name)
            names = value.split(",") if isinstance(value, str) else value
            object.__setattr__(self, name, tuple(n.strip() for n in names if n.strip()))
        for flag, value, choices in (
            ("--format", self.format, get_args(Format)),
            ("--text-unit", self.text_unit, get_args(TextUnit)),
        ):
            if value is not None and value not in choices:
                raise UsageError(f"{flag} is one of {', '.join(choices)}, not {value!r}")
        if self.encoding is not None:
            try:
                "".encode(codecs.lookup(self.encoding).name)
            except LookupError:
                raise UsageError(
                    f"--encoding {self.encoding} is not a known text encoding"
                ) from None
        if len(self.text_column) > 2:
            raise UsageError(
                "--text-column takes one column, or two for pairs; use --template for more"
            )
        if self.text_column and self.template:
            raise UsageError("give --text-column or --template, not both")
        if self.ignore_column and (self.text_column or self.template):
            raise UsageError(
                "--ignore-column cannot go with --text-column or --template, which name the text"
            )
        if self.template == "":
            raise UsageError("--template is empty")

    def require_applied(self, applied: Collection[str]) -> None:
        """Refuse an option that none of the data, now read, had a use for."""
        for name, need in _NEEDS.items():
            if getattr(self, name) != getattr(ReadOptions, name) and name not in applied:
                raise UsageError(f"--{name.replace('_', '-')} does nothing here: it is for {need}")
        for column in self.ignore_column:
            if f"ignore_column {column.casefold()}" not in applied:
                raise UsageError(f"--ignore-column: no source has a column {column!r}")


def unescape(text: str | None) -> str | None:
    """Shells make a real line break hard to type."""
    escapes = {"n": "\n", "t": "\t", "\\": "\\"}
    return text and re.sub(r"\\([nt\\])", lambda match: escapes[match[1]], text)
