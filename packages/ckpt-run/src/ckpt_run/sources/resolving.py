"""Resolve what the user named into files and streams, and read records from them."""

import hashlib
import io
import itertools
import lzma
import os
import re
import shutil
import tempfile
import weakref
import zlib
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO

from ckpt_run.records import columns
from ckpt_run.records.layouts import KNOWN_COLUMNS
from ckpt_run.records.options import Format, ReadOptions
from ckpt_run.records.recognition import NumberedRows
from ckpt_run.sources import arrow, classes, jsonfiles, npz, tables
from ckpt_run.sources.textfiles import TextFile, read_every_line, read_lines, read_text
from manifest_common import ToolError, UsageError
from manifest_common.artifacts import inputs
from manifest_common.disk.files import StrPath, absolute
from manifest_common.disk.hashing import hash_file, list_files, tree_digest
from manifest_common.manifest import SUFFIX, Input

_HUB = re.compile(r"hf:(?://datasets/)?([^:@]+)(?:@([^:]+))?(?::([^:]*))?(?::([^:]+))?")
_COMPRESSED = (".gz", ".bz2", ".xz")
_FORMATS: dict[str, Format] = {
    ".txt": "text",
    ".text": "text",
    ".raw": "text",
    ".md": "text",
    ".json": "json",
    ".jsonl": "json",
    ".ndjson": "json",
    ".csv": "csv",
    ".tsv": "tsv",
    ".parquet": "parquet",
    ".arrow": "arrow",
    ".feather": "arrow",
    ".npz": "npz",
}
_NOT_DATA = ("readme.md", "license.txt", "license.md", "dataset_info.json", "dataset_infos.json")


@dataclass(frozen=True)
class Part:
    """One file or stream of a source."""

    name: str
    unit: str  # what its rows' numbers count
    rows: NumberedRows

    def where(self, number: int) -> str:
        return f"{self.name} {self.unit} {number}"


class OpenSource(ABC):
    """A source that was found to exist. `name` holds no folder, so it can go in a manifest."""

    name: str
    path: Path | None = None
    passed_over: tuple[str, ...] = ()

    def __init__(self) -> None:
        self.applied: set[str] = set()  # the options that it has had a use for

    @abstractmethod
    def parts(self) -> Iterator[Part]: ...

    @property
    def paths(self) -> list[Path]:
        """What an output must not replace."""
        return [self.path] if self.path else []

    def describe(self, role: str) -> Input:
        return Input(role)


def open_source(data: StrPath | Iterable[Any], options: ReadOptions) -> OpenSource:
    if not isinstance(data, str | os.PathLike):
        return _Objects(data, bool(options.label_column))
    spec = os.fspath(data)
    path = Path(spec)
    if spec == "-":
        return _Pipe(None, options)
    if spec and os.path.lexists(spec):
        return _Files(path, options) if path.is_file() or path.is_dir() else _Pipe(path, options)
    if match := _HUB.fullmatch(spec):
        name, revision, config, split = match.groups()
        hub = _Hub(
            name,
            revision,
            config or options.config,
            split or options.split or "train",
            bool(options.label_column),
        )
        if not config or config == options.config:
            hub.applied.add("config")
        if not split or split == options.split:
            hub.applied.add("split")
        return hub
    could_be_hub = re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", spec) and not format_of(path)
    hint = f"; for the Hub data set of that name, write hf:{spec}" if could_be_hub else ""
    raise ToolError(f"{spec or repr(spec)} does not exist{hint}")


class _Objects(OpenSource):
    name = "python"

    def __init__(self, data: Iterable[Any], labelled: bool) -> None:
        super().__init__()
        self._features = classes.features_of(data) if labelled else None
        if isinstance(data, Mapping):
            if "input_ids" not in data:
                raise UsageError(
                    f"expected records, and got a mapping of {columns.listing(data)}; "
                    "pass one split of it, or a list of rows"
                )
            data = [data]  # what a tokenizer returns for a batch
        elif hasattr(data, "itertuples"):  # iterating a DataFrame would give its column names
            frame: Any = data
            data = frame.astype(object).where(frame.notna(), None).to_dict("records")
        try:
            self._items = iter(data)
        except TypeError:
            raise UsageError(f"cannot read records from a {type(data).__name__}") from None

    def parts(self) -> Iterator[Part]:
        rows = (classes.with_class_names(item, self._features) for item in self._items)
        yield Part("the data's", "item", enumerate(rows))


class _Hub(OpenSource):
    def __init__(
        self, name: str, revision: str | None, config: str | None, split: str, labelled: bool
    ) -> None:
        super().__init__()
        self._labelled = labelled
        self.name = f"hf:{name}:{config or ''}:{split}"
        self._id, self._revision, self._config, self._split = name, revision, config, split

    def parts(self) -> Iterator[Part]:
        rows = arrow.read_hub(self._id, self._config, self._split, self._revision, self._labelled)
        yield Part(self.name, "row", rows)

    def describe(self, role: str) -> Input:
        return Input(role, hub_id=self._id, revision=self._revision)


class _Pipe(OpenSource, io.RawIOBase):
    """Stdin or a named pipe. It can be read only once, so it is hashed on the way."""

    def __init__(self, fifo: Path | None, options: ReadOptions) -> None:
        super().__init__()
        self.name = fifo.name if fifo else "stdin"
        self._options, self._hash, self._complete = options, hashlib.sha256(), False
        self._stream = fifo.open("rb") if fifo else inputs.stdin_bytes()
        self._owned, self._position = fifo is not None, 0
        self._first = self._stream.read(1)
        if not self._first:
            raise ToolError(f"{fifo} is empty" if fifo else inputs.NOTHING_UPSTREAM)

    def readable(self) -> bool:
        return True

    def tell(self) -> int:
        return self._position

    def readinto(self, buffer: Any) -> int:
        data = self._first + self._stream.read(len(buffer) - len(self._first))
        self._first = b""
        self._hash.update(data)
        self._position += len(data)
        self._complete = not data
        buffer[: len(data)] = data
        return len(data)

    def parts(self) -> Iterator[Part]:
        try:
            stream: io.BufferedReader = io.BufferedReader(self)
            yield Part(
                self.name, "line", _read_stream(stream, self.name, self._options, self.applied)
            )
        finally:
            if self._owned:
                self._stream.close()

    def describe(self, role: str) -> Input:
        return Input(role, sha256=self._hash.hexdigest() if self._complete else None)


class SpooledPipe(OpenSource):
    """A pipe that is copied to a file with no name, so that it can be read more than once."""

    def __init__(self, pipe: BinaryIO, name: str, options: ReadOptions) -> None:
        super().__init__()
        self.name, self._options = name, options
        self._file = tempfile.TemporaryFile()  # noqa: SIM115
        weakref.finalize(self, self._file.close)
        shutil.copyfileobj(pipe, self._file)
        self._file.flush()

    def open(self) -> io.BufferedReader:
        """The copy, from its start. Closing this leaves it in place."""
        os.lseek(self._file.fileno(), 0, os.SEEK_SET)
        return open(self._file.fileno(), "rb", closefd=False)

    def parts(self) -> Iterator[Part]:
        with self.open() as stream:
            rows = _read_stream(stream, self.name, self._options, self.applied)
            yield Part(self.name, "line", rows)

    def describe(self, role: str) -> Input:
        with self.open() as stream:
            return Input(role, sha256=hashlib.file_digest(stream, "sha256").hexdigest())


class _Files(OpenSource):
    path: Path

    def __init__(self, path: Path, options: ReadOptions) -> None:
        super().__init__()
        self.path, self.name, self._options = path, absolute(path).name, options
        self._files = [path]
        if path.is_dir():
            saved = arrow.saved_dataset_files(path, options.split or "train")
            self._files = self._data_files() if saved is None else saved
            if (path / "dataset_dict.json").is_file():
                self.applied.add("split")
        self.applied.add("format")

    def _data_files(self) -> list[Path]:
        names = [
            name
            for name in list_files(self.path)
            if not re.search(r"(^|/)\.", name) and not name.endswith(SUFFIX)
        ]
        wanted = {name: self._is_data(self.path / name) for name in names}
        self.passed_over = tuple(name for name in names if not wanted[name])
        if not any(wanted.values()):
            raise ToolError(
                f"{self.path} holds no {', '.join(_FORMATS)} files; "
                "--format text reads files with other endings"
            )
        return [self.path / name for name in names if wanted[name]]

    def _is_data(self, file: Path) -> bool:
        known, forced = format_of(file), self._options.format
        readable = known in (None, forced) if forced else known is not None
        return readable and file.is_file() and file.name.lower() not in _NOT_DATA

    def parts(self) -> Iterator[Part]:
        for file in self._files:
            kind = self._options.format or format_of(file)
            if kind == "npz":
                rows = npz.read_npz(file, bool(self._options.label_column))
                yield Part(str(file), "row", enumerate(rows, 1))
            elif kind in ("parquet", "arrow"):
                table = arrow.read_arrow(file, str(file), self._options, parquet=kind == "parquet")
                yield Part(str(file), "row", table)
            else:
                with file.open("rb") as stream:
                    yield Part(
                        str(file),
                        "line",
                        _read_stream(stream, str(file), self._options, self.applied),
                    )

    def describe(self, role: str) -> Input:
        if self.path.is_file():
            return inputs.describe(role, self.path)
        digests = {f.relative_to(self.path).as_posix(): hash_file(f) for f in self._files}
        return Input(role, absolute(self.path), sha256=tree_digest(digests).sha256)


def _suffix(path: Path) -> str:
    name = Path(path.name.lower())
    return (Path(name.stem) if name.suffix in _COMPRESSED else name).suffix


def format_of(path: Path) -> Format | None:
    return _FORMATS.get(_suffix(path))


def _read_stream(
    stream: io.BufferedReader, name: str, options: ReadOptions, applied: set[str]
) -> NumberedRows:
    applied |= {"format", "encoding"}
    try:
        file = TextFile(stream, name, options.encoding)
        known = _column_names(options)
        kind = options.format or _format_by_content(file, format_of(Path(name)), known, options)
        if kind == "text":
            applied.add("text_unit")
            if options.every_record:
                yield from read_every_line(file)
            elif options.pack:
                yield from read_lines(file, options.text_unit)
            else:
                yield from read_text(file, options.text_unit)
        elif kind == "json":
            yield from jsonfiles.read_json(file, lines_expected=_suffix(Path(name)) != ".json")
        elif kind in ("csv", "tsv"):
            separator = "," if kind == "csv" else "\t"
            yield from tables.read_table(file, separator, known, options.every_record)
        else:
            raise ToolError(f"{kind} cannot be read from a pipe; give its file")
    except UnicodeError as error:
        raise ToolError(
            f"{name} is binary, is cut short or has another --encoding: {error}"
        ) from error
    except (EOFError, zlib.error, lzma.LZMAError, OSError) as error:
        if getattr(error, "errno", None):  # the disk's fault, not the archive's
            raise
        raise ToolError(f"{name} is a damaged or incomplete archive: {error}") from error


def _format_by_content(
    file: TextFile, named: Format | None, known: frozenset[str], options: ReadOptions
) -> Format:
    if named not in (None, "text"):
        return named
    if jsonfiles.looks_like_json(file, sure=named == "text"):
        return "json"
    # Excel's "Unicode Text" export is a table in a .txt file.
    if tables.looks_like_table(file, known, sure=named == "text"):
        return "csv"
    if named is None and options.every_record:
        if options.text_column:
            return "csv"
        first = "".join(file.first_lines(1)).strip()
        if columns.fold(first).strip('"') in ("text", "sentence"):
            # Either guess could shift every answer.
            raise UsageError(
                f"{file.name} starts with {first!r}, which may be a header or a text; "
                "give --format csv or --format lines"
            )
    return "text"


def _column_names(options: ReadOptions) -> frozenset[str]:
    """Names that mark a row of a table as its header."""
    template = columns.Template(options.template).columns if options.template else ()
    named = (options.text_column, options.ignore_column, options.stratify, template)
    asked = itertools.chain(*named, filter(None, [options.label_column]))
    return KNOWN_COLUMNS | {"anchor", "ner_tags", "query-id"} | set(map(columns.fold, asked))
