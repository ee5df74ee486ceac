"""`stats`: describe a file of rows."""

import math
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from ckpt_run.sources.npz import read_npz
from manifest_common import Row, ToolError, UsageError, read_rows
from manifest_common.artifacts import inputs
from manifest_common.disk.files import StrPath
from manifest_common.terminal import console

_BINS = 10
_BAR_WIDTH = 40


@dataclass(frozen=True)
class Bin:
    shortest: int
    longest: int
    rows: int


@dataclass(frozen=True)
class Stats:
    """Lengths leave padding out. Figures that need the tokenizer are None when it is not known."""

    rows: int
    real_tokens: int
    padded_tokens: int
    padding_share: float
    shortest: int
    median: float
    mean: float
    longest: int
    histogram: tuple[Bin, ...]
    distinct_tokens: int
    vocab_size: int | None
    vocabulary_coverage: float | None
    special_share: float | None
    unknown_share: float | None

    def readable(self) -> str:
        def share(value: float | None) -> str:
            return "unknown; pass --tokenizer" if value is None else f"{value:.1%}"

        summary = [
            ("rows", self.rows),
            ("tokens", f"{self.real_tokens:,} real, {self.padded_tokens:,} with padding"),
            (
                "length",
                f"{self.shortest:,} to {self.longest:,}, "
                f"median {self.median:g}, mean {self.mean:.1f}",
            ),
            ("distinct tokens", self.distinct_tokens),
            ("vocabulary coverage", share(self.vocabulary_coverage)),
            ("padding", share(self.padding_share)),
            ("special tokens", share(self.special_share)),
            ("unknown tokens", share(self.unknown_share)),
        ]
        tallest = max(item.rows for item in self.histogram)
        bars = [
            (
                f"{b.shortest}-{b.longest}" if b.longest > b.shortest else str(b.shortest),
                b.rows,
                "#" * math.ceil(_BAR_WIDTH * b.rows / tallest),
            )
            for b in self.histogram
        ]
        histogram = console.format_table(bars, ("length", "rows", ""))
        return f"{console.format_table(summary)}\n\n{histogram}"


def stats(file: StrPath, tokenizer: StrPath | None = None, *, revision: str | None = None) -> Stats:
    """Describe `.jsonl` or `.npz` rows, or `-`. The tokenizer defaults to the manifest's."""
    inputs.one_stdin(file, tokenizer)
    if revision is not None and tokenizer is None:
        raise UsageError("--revision needs --tokenizer")
    rows: Iterable[Row]
    if Path(file).suffix.lower() == ".npz":
        path = inputs.resolve_path(file)
        rows, source = _npz_rows(path), inputs.describe("rows", path)
    else:
        rows = opened = read_rows(file)
        source = opened.source
    known: dict[str, Any] = source.manifest.results.get("tokenizer", {}) if source.manifest else {}
    if not _is_summary(known):
        raise ToolError(f"results.tokenizer in the manifest of {file} is malformed; build it again")
    if tokenizer is not None:
        from ckpt_run.model.text_settings import tokenizer_source
        from ckpt_run.tokenizer.loading import ModelTokenizer
        from manifest_common.model.source import locate_model

        given = ModelTokenizer(tokenizer_source(locate_model(tokenizer, revision))).summary()
        if known.get("fingerprint", given["fingerprint"]) != given["fingerprint"]:
            raise ToolError(f"the rows in {file} come from another tokenizer than {tokenizer}")
        known = given

    counts: Counter[int] = Counter()
    lengths, padded = [], 0
    for row in rows:
        real_ids = row.unpadded().input_ids
        counts.update(real_ids)
        lengths.append(len(real_ids))
        padded += len(row.input_ids)
    real, vocab_size = counts.total(), known.get("vocab_size")
    if not real:
        raise ToolError(f"{file} holds no tokens")
    if vocab_size and max(counts) >= vocab_size:
        raise ToolError(f"{file}: token id {max(counts)} is past the vocabulary of {vocab_size:,}")
    special = sum(counts[token] for token in known.get("special_ids", ()))
    return Stats(
        rows=len(lengths),
        real_tokens=real,
        padded_tokens=padded,
        padding_share=1 - real / padded,
        shortest=min(lengths),
        median=float(np.median(lengths)),
        mean=real / len(lengths),
        longest=max(lengths),
        histogram=_histogram(lengths),
        distinct_tokens=len(counts),
        vocab_size=vocab_size,
        vocabulary_coverage=len(counts) / vocab_size if vocab_size else None,
        special_share=special / real if vocab_size else None,
        unknown_share=counts[known.get("unknown_id", -1)] / real if vocab_size else None,
    )


def _is_summary(known: Any) -> bool:
    if not isinstance(known, dict) or not isinstance(ids := known.get("special_ids", []), list):
        return False
    numbers = (*ids, known.get("vocab_size") or 0, known.get("unknown_id") or 0)
    return all(isinstance(number, int) for number in numbers)


def _histogram(lengths: list[int]) -> tuple[Bin, ...]:
    low, high = min(lengths), max(lengths)
    width = (high - low) // _BINS + 1
    counts = Counter((length - low) // width for length in lengths)
    starts = enumerate(range(low, high + 1, width))
    return tuple(Bin(start, min(start + width - 1, high), counts[at]) for at, start in starts)


def _npz_rows(path: Path) -> Iterator[Row]:
    for row in read_npz(path):
        yield Row(row["input_ids"], row.get("attention_mask") or [1] * len(row["input_ids"]))
