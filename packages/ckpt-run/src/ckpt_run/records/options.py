"""How a source is read."""

import codecs
import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Annotated, ClassVar, Literal

from ckpt_run.asking.flags import Flag, Flags
from manifest_common import UsageError

Format = Literal["text", "json", "csv", "tsv", "parquet", "arrow", "npz"]
TextUnit = Literal["line", "paragraph", "file"]

_NEEDS = {
    "format": "files and pipes",
    "encoding": "text, JSON and tables",
    "text_unit": "plain text files, and --format text reads any file as one",
    "config": "hf: sources that name no config",
    "split": "hf: sources that name no split, saved DatasetDicts and BEIR folders",
    "text_column": "rows with columns, and --format csv reads a text file as a table",
    "template": "rows with columns, and a line of a text file is {text}",
    "as_chat": "text, not token ids",
    "chat_template": "chats, and --as-chat makes one of plain text",
    "clean": "text, not token ids",
}


def unescape(text: str) -> str:
    """Shells make a real line break hard to type."""
    escapes = {"n": "\n", "t": "\t", "\\": "\\"}
    return re.sub(r"\\([nt\\])", lambda match: escapes[match[1]], text)


TextColumn = Annotated[
    str | Sequence[str],
    Flag("The column or key that holds the text, or two for pairs.", "COL[,COL]", parse=str),
]
IgnoreColumn = Annotated[
    str | Sequence[str], Flag("Columns that are no part of the text.", "COL,...", parse=str)
]
Template = Annotated[
    str | None, Flag("Make text from columns: '{a} {b[0].c}'.", "TEXT", parse=unescape)
]
Encoding = Annotated[
    str | None, Flag("For files that are not Unicode, such as cp1252.", "NAME", public=True)
]


@dataclass(frozen=True, kw_only=True)
class ReadOptions(Flags):
    """The flags of `calib-data build` that reading depends on."""

    every_record: ClassVar[bool] = False  # each is answered in its place, so a blank line counts
    tool: ClassVar[str] = "calib-data"  # whose `datasets` extra to ask for

    text_column: TextColumn = ()
    ignore_column: IgnoreColumn = ()
    label_column: Annotated[
        str | None,
        Flag(
            "Carry this column's class, score or words' tags, and the text, for the metric that "
            "coreml-run compare reports. Repeated records stay, except under --holdout.",
            "COL",
        ),
    ] = None
    label_names: Annotated[
        str | Sequence[str],
        Flag(
            "What the label's numbers stand for, from 0, as in O,B-PER,I-PER.",
            "NAME,...",
            parse=str,
        ),
    ] = ()
    search: Annotated[
        bool,
        Flag(
            "Carry every query, its passages and their relevance, for the nDCG that coreml-run "
            "compare reports: from pairs, triplets, or BEIR's folder or three files."
        ),
    ] = False
    stratify: Annotated[
        str | Sequence[str], Flag("Keep these columns' proportions.", "COL,...", parse=str)
    ] = ()
    template: Template = None
    as_chat: Annotated[bool, Flag("Wrap plain text as a user turn.")] = False
    clean: Annotated[bool, Flag("Trim text, compose accents, replace no-break spaces.")] = False
    format: Annotated[
        Format | None, Flag("How to read the sources. Default: by ending and content.")
    ] = None
    encoding: Encoding = None
    text_unit: Annotated[TextUnit, Flag("What one record is in a text file.")] = "line"
    config: Annotated[str | None, Flag("Config of a Hub data set.", "NAME")] = None
    split: Annotated[
        str | None,
        Flag(
            "Split of a Hub, save_to_disk or BEIR data set. Default: train, but BEIR's test "
            "under --search.",
            "NAME",
        ),
    ] = None
    pack: Annotated[bool, Flag("Join and split records into rows of exactly --seq-len.")] = False

    def __post_init__(self) -> None:
        # A lone string is a Sequence too, and would be taken letter by letter.
        for name in ("text_column", "ignore_column", "stratify", "label_names"):
            value = getattr(self, name)
            names = value.split(",") if isinstance(value, str) else value
            object.__setattr__(self, name, tuple(n.strip() for n in names if n.strip()))
        super().__post_init__()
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
        if not self.label_column or self.search:
            self.refuse("label_names", because="needs a --label-column of classes")
        if self.search:
            self.refuse("template", "as_chat", "pack", because="cannot go with --search")
            if len(self.text_column) == 1:
                raise UsageError("under --search, --text-column takes two: QUERY,PASSAGE")

    def require_applied(self, applied: Collection[str]) -> None:
        """Refuse an option that none of the data, now read, had a use for."""
        for name, need in _NEEDS.items():
            if name not in applied:
                self.refuse(name, because=f"does nothing here: it is for {need}")
        for column in self.ignore_column:
            if f"ignore_column {column.casefold()}" not in applied:
                raise UsageError(f"--ignore-column: no source has a column {column!r}")
