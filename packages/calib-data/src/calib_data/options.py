"""What a caller can ask for, checked before any file is opened."""

import math
import os
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, fields, replace
from typing import Annotated, Any, Literal, cast

from ckpt_run.asking.common import OUTPUT, Force, PassagePrompt, QueryPrompt, Revision
from ckpt_run.asking.flags import Flag, Request
from ckpt_run.records.options import ReadOptions, unescape
from manifest_common import UsageError
from manifest_common.disk.files import StrPath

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


def _parse_samples(text: str) -> int | str:
    return int(text) if text.isdecimal() else text.lower()


def _parse_weights(text: str) -> tuple[float, ...]:
    try:
        return tuple(map(float, text.split(",")))
    except ValueError:
        raise UsageError("--weights takes one number for each source, as in 3,1") from None


@dataclass(frozen=True, kw_only=True)
class Options(ReadOptions):
    """The flags of `calib-data build`, under the same names."""

    samples: Annotated[
        int | Literal["all"] | None,
        Flag(
            f"Rows to write. Default: up to {DEFAULT_SAMPLES}, sampled; all with --label-column "
            "or --search.",
            "N|all",
            parse=_parse_samples,
            public=True,
        ),
    ] = None
    seq_len: Annotated[
        int | None,
        Flag("Longest row. Default: the model's max_seq_length, or up to 512.", "N", least=1),
    ] = None
    seed: Annotated[int, Flag("Seed of the sample.", "N", least=0)] = 0
    exact: Annotated[bool, Flag("Fail, not warn, when there are too few rows.")] = False
    min_length: Annotated[
        int, Flag("Drop records with fewer tokens, special ones aside.", "N", least=1)
    ] = 1
    keep_duplicates: Annotated[
        bool, Flag("Keep repeated records, and those with the same tokens.")
    ] = False
    exclude: Annotated[
        Sequence[StrPath], Flag("Keep this file's text out. Repeatable.", "FILE", role="excluded")
    ] = ()
    holdout: Annotated[int, Flag("Rows of a disjoint set, for --holdout-output.", "N", least=0)] = 0
    separator: Annotated[
        str | None,
        Flag(
            r"With --pack: put after each record, such as '\n'. Default: nothing.",
            "TEXT|eos",
            parse=unescape,
        ),
    ] = None
    bos: Annotated[BosPolicy, Flag("What the tokenizer's special tokens wrap when packing.")] = (
        "row"
    )
    keep_tail: Annotated[bool, Flag("Keep the last, shorter packed row.")] = False
    pad: Annotated[bool, Flag("Pad every row to --seq-len.")] = False
    padding_side: Annotated[
        Side | None, Flag("For --pad or an .npz. Default: the tokenizer's.")
    ] = None
    order: Annotated[
        Order, Flag("Order of the records; ascending and descending go by length.")
    ] = "read"
    chat_template: Annotated[
        StrPath | None,
        Flag("A Jinja file to use in place of the model's.", "FILE", role="chat-template"),
    ] = None
    query_prompt: QueryPrompt = None
    passage_prompt: PassagePrompt = None
    max_records: Annotated[
        int | None, Flag("Read only the first N of each source.", "N", least=1)
    ] = None
    skip_invalid: Annotated[bool, Flag("Count bad rows and go on.")] = False

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.samples not in (None, "all") and not (
            isinstance(self.samples, int) and self.samples >= 1
        ):
            raise UsageError(
                f"--samples must be a whole number of at least 1, or `all`, not {self.samples!r}"
            )
        if isinstance(self.exclude, str | os.PathLike):
            object.__setattr__(self, "exclude", (self.exclude,))
        if self.label_column is not None or self.search:
            # An accuracy is that of the whole set, unless the caller asks for a part.
            if self.samples is None:
                object.__setattr__(self, "samples", "all")
            if not self.holdout:
                object.__setattr__(self, "keep_duplicates", True)
        self._check_combinations()

    def _check_combinations(self) -> None:
        everything = self.samples == "all" and not self.holdout
        prompted = self.changed("query_prompt", "passage_prompt")
        conflicts = [
            (self.label_column == "", "--label-column is empty"),
            (
                self.label_column and self.pack,
                "--label-column cannot go with --pack, which joins records of different labels",
            ),
            (
                self.search and not everything,
                "--search keeps every record, or queries would lose their passages; "
                "to judge on fewer queries, give --samples to compare",
            ),
            (
                self.label_column and not self.search and prompted,
                "a prompt goes with --search, or with rows that have no --label-column",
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


@dataclass(frozen=True)
class Build(Request):
    command = ("calib-data", "build")

    sources: Annotated[
        Sequence[Source | str],
        Flag(
            "Files, folders, - or hf:NAME[@REV][:CONFIG[:SPLIT]].",
            "SOURCE...",
            argument=True,
            role="source",
        ),
    ]
    tokenizer: Annotated[
        StrPath,
        Flag(
            "Hub id, model folder, bundle, or - for the previous step's output. "
            "No weights are fetched.",
            "MODEL",
            role="tokenizer",
            pinned_by="--revision",
        ),
    ]
    output: Annotated[
        StrPath | None,
        Flag(
            "A .jsonl, .npz or .txt file. Default: rows on stdout.", "FILE", OUTPUT, stand_in="rows"
        ),
    ]
    options: Options
    weights: Annotated[
        Sequence[float] | None,
        Flag("Each source's share. Default: by size.", "W,...", parse=_parse_weights, public=True),
    ] = None
    holdout_output: Annotated[
        StrPath | None, Flag("Where the evaluation set goes.", "FILE", stand_in="held-out")
    ] = None
    revision: Revision = None
    force: Force = False

    def weighted_sources(self) -> list[Source]:
        sources = [item if isinstance(item, Source) else Source(item) for item in self.sources]
        if self.weights is None:
            return sources
        if len(self.weights) != len(sources):
            raise UsageError(
                f"--weights takes one number for each source ({len(sources)} here), as in 3,1"
            )
        weighted = [
            replace(source, weight=weight)
            for source, weight in zip(sources, self.weights, strict=True)
        ]
        if len(weighted) == 1:
            raise UsageError("--weights needs two sources or more")
        return weighted
