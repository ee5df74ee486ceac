"""Turn bytes into lines, whatever their compression, encoding and line ends."""

import bz2
import gzip
import io
import itertools
import json
import lzma
import re
from collections.abc import Iterator

from ckpt_run.records.options import TextUnit
from ckpt_run.records.recognition import MAX_RECORD_CHARS, Line, NumberedRows
from manifest_common import ToolError

HEAD_CHARS = 1 << 20
# Past either size, an archive may expand only so many times. Text does so about 4 times.
MAX_EXPANSION = 200
_FREE_CHARS, _FREE_LINES = 64 << 20, 1_000_000

_NOT_TEXT = {
    b"PK\x03\x04": "a zip archive or a spreadsheet; unpack it or save it as CSV",
    b"\xd0\xcf\x11\xe0": "an Office document; save it as text or CSV",
    b"\x28\xb5\x2f\xfd": "zstd-compressed; pipe it in with `zstd -dc`",
    b"%PDF-": "a PDF; extract its text first",
    b"PAR1\x15": "Parquet; give it as a file that ends in .parquet",
    b"version https://git-lfs": "a Git LFS pointer; run `git lfs pull`",
}


def _decompressed(stream: io.BufferedReader) -> io.BufferedReader:
    for magic, module in ((rb"\x1f\x8b", gzip), (rb"BZh\d1AY&SY", bz2), (rb"\xfd7zXZ", lzma)):
        if re.match(magic, stream.peek()):
            return io.BufferedReader(module.open(stream))
    return stream


class TextFile:
    """A text stream whose first lines can be looked at before it is read."""

    def __init__(self, stream: io.BufferedReader, name: str, encoding: str | None) -> None:
        self.name, self._stored = name, stream
        stream = _decompressed(stream)
        self._compressed = stream is not self._stored
        for magic, what in _NOT_TEXT.items():
            if stream.peek().startswith(magic):
                raise ToolError(f"{name} is {what}")
        found = json.detect_encoding(stream.peek())
        marked = found in ("utf-8-sig", "utf-16", "utf-32")
        # Undecodable bytes stay as surrogates, so the row that holds them can be named.
        self._text = io.TextIOWrapper(
            stream, found if marked else encoding or found, "surrogateescape"
        )
        self.head = self._text.read(HEAD_CHARS)
        self.head_is_whole = len(self.head) < HEAD_CHARS
        if not (marked or encoding) and self.head.count("\0") > max(2, len(self.head) // 32):
            raise ToolError(f"{name} is binary, not text; if it is text, name its --encoding")

    def chunks(self) -> Iterator[str]:
        chunk, chars, lines = self.head, 0, 0
        while chunk:
            yield chunk
            if self._compressed:
                chars, lines = chars + len(chunk), lines + chunk.count("\n")
                if chars > _FREE_CHARS or lines > _FREE_LINES:
                    check_expansion(self.name, self._stored.tell(), chars)
            chunk = self._text.read(HEAD_CHARS)

    def lines(self) -> Iterator[str]:
        """Lines without their ends. Only CR and LF end one, unlike in `str.splitlines`."""
        number, rest = 1, ""
        for chunk in self.chunks():
            # Files joined with `cat` keep their byte-order marks.
            *whole, rest = (rest + chunk).replace("\n\ufeff", "\n").split("\n")
            yield from whole
            number += len(whole)
            self.check_size(len(rest), number)
        if rest:
            yield rest

    def first_lines(self, count: int) -> list[str]:
        """Those that are not blank."""
        lines = (line.removesuffix("\n") for line in io.StringIO(self.head) if line.strip())
        return list(itertools.islice(lines, count))

    def check_size(self, chars: int, line: int) -> None:
        if chars > MAX_RECORD_CHARS:
            raise ToolError(
                f"{self.name} line {line}: one record is over {MAX_RECORD_CHARS:,} characters; "
                "split it, or check --format and --text-unit"
            )


def check_expansion(name: str, stored: int, expanded: int) -> None:
    if expanded > MAX_EXPANSION * stored:
        raise ToolError(
            f"{name} expands past the limit of {MAX_EXPANSION} times its size; "
            "if it is really that large, unpack it first"
        )


def read_lines(file: TextFile, unit: TextUnit) -> NumberedRows:
    """As `read_text`, but each record comes with the blank lines after it, for packing."""
    start, size, continues = 0, 0, False
    block: list[str] = []
    blanks: list[str] = []
    for number, line in enumerate(file.lines(), 1):
        if line and not line.isspace():
            if block and unit == "file":
                block += blanks
                blanks = []
            elif block and (blanks or unit == "line"):
                yield start, Line("\n".join(block), "\n".join(("", *blanks, "")), continues)
                block, continues = [], True
            if not block:
                start, size, blanks = number, 0, []
            block.append(line)
        elif block:
            blanks.append(line)
        else:
            continue
        size += len(line) + 1
        file.check_size(size, start)
    if block:
        yield start, Line("\n".join(block), "\n".join(("", *blanks, "")), continues)


def read_every_line(file: TextFile) -> NumberedRows:
    """Blank lines too, but for those after the last text."""
    last = 0
    for number, line in read_text(file, "line"):
        yield from ((blank, "") for blank in range(last + 1, number))
        yield number, line
        last = number


def read_text(file: TextFile, unit: TextUnit) -> NumberedRows:
    lines = enumerate(file.lines(), 1)
    if unit == "line":
        yield from ((number, line) for number, line in lines if line and not line.isspace())
        return
    start, size, block = 1, 0, list[str]()
    for number, line in lines:
        if line.strip() or (unit == "file" and block):
            if not block:
                start, size = number, 0
            block.append(line)
            size += len(line) + 1
            file.check_size(size, start)
        elif block:
            yield start, "\n".join(block)
            block = []
    while block and not block[-1].strip():
        block.pop()
    if block:
        yield start, "\n".join(block)
