"""Turn bytes into lines, whatever their compression, encoding and line ends."""

import bz2
import codecs
import gzip
import io
import lzma
import re
from collections.abc import Iterator
from typing import Any, BinaryIO, cast

from calib_data.options import TextUnit
from manifest_common import ToolError

MAX_RECORD_CHARS = 64 << 20
HEAD_CHARS = 1 << 20

# Each row comes with its line number. One that cannot be parsed comes as a BadRow.
NumberedRows = Iterator[tuple[int, Any]]

_BOMS = (  # UTF-32 first: its little-endian mark starts with UTF-16's
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF8, "utf-8-sig"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)
_NOT_TEXT = {
    b"PK\x03\x04": "a zip archive or a spreadsheet; unpack it or save it as CSV",
    b"\xd0\xcf\x11\xe0": "an Office document; save it as text or CSV",
    b"\x28\xb5\x2f\xfd": "zstd-compressed; pipe it in with `zstd -dc`",
    b"%PDF-": "a PDF; extract its text first",
    b"PAR1\x15": "Parquet; give it as a file that ends in .parquet",
    b"version https://git-lfs": "a Git LFS pointer; run `git lfs pull`",
}


class _Replay(io.RawIOBase):
    """Give back bytes that were read to identify a stream, since a pipe cannot seek."""

    def __init__(self, head: bytes, rest: BinaryIO) -> None:
        self._head, self._rest = io.BytesIO(head), rest

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        data = self._head.read(len(buffer)) or self._rest.read(len(buffer))
        buffer[: len(data)] = data
        return len(data)


def _peek(stream: BinaryIO) -> tuple[bytes, BinaryIO]:
    head = stream.read(4096)
    return head, cast(BinaryIO, io.BufferedReader(_Replay(head, stream), 1 << 18))


def _decompressed(stream: BinaryIO) -> BinaryIO:
    head, stream = _peek(stream)
    if head.startswith(b"\x1f\x8b"):
        return cast(BinaryIO, gzip.open(stream))
    if re.match(rb"BZh\d1AY&SY", head):
        return cast(BinaryIO, bz2.open(stream))
    if head.startswith(b"\xfd7zXZ"):
        return cast(BinaryIO, lzma.open(stream))
    return stream


def _encoding(head: bytes, name: str, declared: str | None) -> str:
    for magic, what in _NOT_TEXT.items():
        if head.startswith(magic):
            raise ToolError(f"{name} is {what}")
    for mark, encoding in _BOMS:
        if head.startswith(mark):
            return encoding
    if declared:
        return declared
    even, odd = head[::2].count(0), head[1::2].count(0)
    if even + odd <= max(2, len(head) // 32):
        return "utf-8"
    # UTF-16 without a mark: spaces and Latin letters put a zero in every other byte.
    if min(even, odd) * 8 < max(even, odd):
        return "utf-16-le" if odd > even else "utf-16-be"
    raise ToolError(f"{name} is binary, not text; if it is text, name its --encoding")


class TextFile:
    """A text stream whose first lines can be looked at before it is read."""

    def __init__(self, stream: BinaryIO, name: str, encoding: str | None) -> None:
        self.name = name
        head, stream = _peek(_decompressed(stream))
        # Undecodable bytes stay as surrogates, so the row that holds them can be named.
        self._text = io.TextIOWrapper(stream, _encoding(head, name, encoding), "surrogateescape")
        self.head = self._text.read(HEAD_CHARS)

    def chunks(self) -> Iterator[str]:
        yield self.head
        while chunk := self._text.read(HEAD_CHARS):
            yield chunk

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
        return [line for line in self.head.split("\n", 50 * count)[: 50 * count] if line.strip()][
            :count
        ]

    def check_size(self, chars: int, line: int) -> None:
        if chars > MAX_RECORD_CHARS:
            raise ToolError(
                f"{self.name} line {line}: one record is over {MAX_RECORD_CHARS:,} characters; "
                "split it, or check --format and --text-unit"
            )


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
