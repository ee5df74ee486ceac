"""What a caller can ask for, checked before any file is opened."""

import math
import os
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, fields
from typing import Any, Literal, cast, get_args

from ckpt_run.records.options import Format, ReadOptions, TextUnit
from manifest_common import UsageError

BosPolicy = Literal["row", "document", "none"]
Order = Literal["read", "ascending", "descending", "shuffled"]
Side = Literal["left", "right"]

DEFAULT_SAMPLES = 256


@dataclass(frozen=True)
class Source:
    """A file, a folder, `-`, `hf:NAME[:CONFIG[:SPLIT]]` or an iterable of records."""

    data: str | os.PathLike[str] | Iterable[Any]
    weight: float | None = None

    def __post_init__(self) -> None:
        if self.weight is not None and not (math.isfinite(self.weight) and self.weight > 0):
            raise UsageError(f"--weights must be positive numbers, not {self.weight}")


Data = Source | os.PathLike[str] | Iterable[Any]


def as_sources(data: Data) -> list[Source]:
    """Strings are records and `Path`s are files, so neither is ever taken for the other."""
    if isinstance(data, str | bytes):
        raise UsageError(
            "a bare string is ambiguous; pass [text] for one record, "
            "Path(name) for a file or Source('hf:NAME') for a Hub data set"
        )
    items = data if isinstance(data, list | tuple) else [data]
    named = [item for item in items if isinstance(item, Source | os.PathLike)]
    if not named:
        return [Source(cast(Iterable[Any], data))]
    if len(named) < len(items):
        raise UsageError("the list mixes sources with records; wrap the records as Source([...])")
    return [item if isinstance(item, Source) else Source(item) for item in named]


@dataclass(frozen=True, kw_only=True)
class Options:
    """The flags of `calib-data build`, under the same names."""

    format: Format | None = None
    encoding: str | None = None
    text_unit: TextUnit = "line"
    config: str | None = None
    split: str = "train"
    max_records: int | None = None
    skip_invalid: bool = False

    text_column: Sequence[str] = ()
    ignore_column: Sequence[str] = ()
    label_column: str | None = None
    template: str | None = None
    as_chat: bool = False
    chat_template: str | os.PathLike[str] | None = None
    clean: bool = False

    samples: int | Literal["all"] | None = None
    exact: bool = False
    seed: int = 0
    stratify: Sequence[str] = ()
    keep_duplicates: bool = False
    exclude: Sequence[str | os.PathLike[str]] = ()
    holdout: int = 0
    min_length: int = 1

    seq_len: int | None = None
    pack: bool = False
    separator: str | None = None
    bos: BosPolicy = "row"
    keep_tail: bool = False
    pad: bool = False
    padding_side: Side | None = None
    order: Order = "read"

    def __post_init__(self) -> None:
        reading = self.reading  # checks its share of the options
        for name in ("text_column", "ignore_column", "stratify"):
            object.__setattr__(self, name, getattr(reading, name))
        if isinstance(self.exclude, str | os.PathLike):
            object.__setattr__(self, "exclude", (self.exclude,))
        if self.label_column is not None:
            # An accuracy is that of the whole set, unless the caller asks for a part.
            if self.samples is None:
                object.__setattr__(self, "samples", "all")
            if not self.holdout:
                object.__setattr__(self, "keep_duplicates", True)
        self._check_values()
        self._check_combinations()

    def _check_values(self) -> None:
        least = {
            "samples": 1,
            "seq_len": 1,
            "max_records": 1,
            "min_length": 1,
            "holdout": 0,
            "seed": 0,
        }
        for name, limit in least.items():
            value = getattr(self, name)
            unset = value is None and name in ("samples", "seq_len", "max_records")
            if unset or (name, value) == ("samples", "all"):
                continue
            if not isinstance(value, int) or value < limit:
                raise UsageError(
                    f"{_flag(name)} must be a whole number from {limit}, not {value!r}"
                )
        choices = {
            "bos": BosPolicy,
            "order": Order,
            "padding_side": Side,
        }
        for name, kind in choices.items():
            value = getattr(self, name)
            if value is not None and value not in get_args(kind):
                raise UsageError(
                    f"{_flag(name)} is one of {', '.join(get_args(kind))}, not {value!r}"
                )

    def _check_combinations(self) -> None:
        everything = self.samples == "all" and not self.holdout
        conflicts = [
            (self.label_column == "", "--label-column is empty"),
            (
                self.label_column and self.pack,
                "--label-column cannot go with --pack, which joins records of different labels",
            ),
            (self.exact and everything, "--exact needs a number of --samples, or --holdout"),
            (
                self.seed and everything and self.order != "shuffled",
                "--seed does nothing under --samples all without --holdout or --order shuffled",
            ),
            (self.separator is not None and not self.pack, "--separator needs --pack"),
            (self.bos != "row" and not self.pack, "--bos needs --pack"),
            (self.keep_tail and not self.pack, "--keep-tail needs --pack"),
            (
                self.holdout and self.keep_duplicates,
                "--holdout cannot go with --keep-duplicates: a record could land in both sets",
            ),
        ]
        for conflict, message in conflicts:
            if conflict:
                raise UsageError(message)

    def require_applied(self, applied: Collection[str]) -> None:
        """Refuse an option that none of the data, now read, had a use for."""
        self.reading.require_applied(applied)
        if self.chat_template is not None and "chat_template" not in applied:
            raise UsageError(
                "--chat-template does nothing here: it is for chats, and --as-chat makes one of "
                "plain text"
            )

    @property
    def reading(self) -> ReadOptions:
        shared = {f.name for f in fields(ReadOptions)} & {f.name for f in fields(self)}
        return ReadOptions(**{name: getattr(self, name) for name in shared})

    @property
    def wanted_rows(self) -> int | None:
        """None stands for all of them."""
        return None if self.samples == "all" else self.samples or DEFAULT_SAMPLES

    def for_manifest(self) -> dict[str, Any]:
        """Every option but the files, which a manifest lists among its inputs."""
        values = {
            f.name: getattr(self, f.name)
            for f in fields(self)
            if f.name not in ("exclude", "chat_template")
        }
        return {name: list(v) if isinstance(v, tuple) else v for name, v in values.items()}


def _flag(name: str) -> str:
    return "--" + name.replace("_", "-")
