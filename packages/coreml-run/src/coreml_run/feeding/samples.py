"""Reading data for a package: token rows, `.npz`, JSON Lines of named inputs, or images."""

from __future__ import annotations

import hashlib
import os
import shutil
import tempfile
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import IO, Any, overload

import numpy as np

from ckpt_run.measuring.labelled_rows import own_rows, spooled_rows
from ckpt_run.records.labels import label_from_cell
from coreml_run.engine.features import check_inputs
from coreml_run.feeding import arrays, images, tokenizing
from coreml_run.feeding.tokens import takes_tokens, token_layout
from coreml_run.mlpackage.graph import Function
from coreml_run.mlpackage.package import Package, PackageLike, open_package
from manifest_common.artifacts import inputs
from manifest_common.artifacts.rows import (
    ANSWER_SPANS,
    MAX_ROW_BYTES,
    Row,
    Rows,
    open_json_lines,
    read_rows,
)
from manifest_common.disk import files
from manifest_common.errors import InputError, ToolError, UsageError
from manifest_common.manifest import Input
from manifest_common.terminal.console import warn

Sample = Row | dict[str, Any]
"""A row of tokens, or the inputs of one prediction by name."""

DataLike = str | os.PathLike[str]


@dataclass(frozen=True)
class Samples(Sequence[Sample]):
    """The samples of one file or folder, each read and checked when it is asked for."""

    name: str
    source: Input
    """The data's record for a manifest."""
    tokens: bool
    """Whether the samples are token rows."""
    length: int
    read: Callable[[int], Sample]
    label: Callable[[int], str]
    """Where a sample is, for messages."""
    rows: Rows | None = None
    """Token rows as they were given, which may be in another tokenizer's ids."""

    @property
    def path(self) -> Path | None:
        return self.source.path

    def __len__(self) -> int:
        return self.length

    def __iter__(self) -> Iterator[Sample]:
        return map(self.read, range(self.length))

    @overload
    def __getitem__(self, index: int) -> Sample: ...
    @overload
    def __getitem__(self, index: slice) -> list[Sample]: ...
    def __getitem__(self, index: int | slice) -> Sample | list[Sample]:
        chosen = range(self.length)[index]
        return self.read(chosen) if isinstance(chosen, int) else list(map(self.read, chosen))


def read_samples(
    data: DataLike | Rows,
    package: PackageLike,
    function: str | None = None,
    role: str = "evaluation",
    resize: str = "crop",
) -> Samples:
    """Open data for a package. `resize` says how to fit an image of another size."""
    if resize not in images.RESIZING:
        raise UsageError(f"unknown way to resize {resize!r}; use {', '.join(images.RESIZING)}")
    package = open_package(package)
    if resize != "crop" and all(
        f.kind != "image" for f in package.function(function).inputs.values()
    ):
        raise UsageError(f"--resize is for images, and {package.name} takes none")
    if isinstance(data, Rows):
        return _token_rows(data, package, function)
    reader = _Reader(package.function(function), role, resize)
    piped = inputs.is_stdin(data)
    path = Path("stdin") if piped else inputs.resolve_path(data)
    if not piped and (path.is_dir() or path.suffix.lower() in images.SUFFIXES + images.UNREADABLE):
        return reader.images(path)
    if path.suffix.lower() in (".npz", ".npy"):
        if takes_tokens(package, function) and (rows := labelled_npz(path, role)):
            return _token_rows(rows, package, function)
        return reader.arrays(path)
    regular = not piped and path.is_file()
    if takes_tokens(package, function) and not (regular and _holds_named_inputs(path)):
        return _token_rows(read_rows(data, role), package, function)
    return reader.json_lines(path, piped)


def as_samples(
    data: DataLike | Samples, package: Package, function: str | None, resize: str
) -> Samples:
    """A command's data, which its caller may have opened already."""
    if not isinstance(data, Samples):
        return read_samples(data, package, function, resize=resize)
    if resize != "crop":
        raise UsageError(f"{data.name} is open already; give `resize` to read_samples")
    return data


def labelled_npz(path: Path, role: str) -> Rows | None:
    """The rows of an `.npz` that has `input_ids` and a `label` or answers for each."""
    if not any(arrays.holds(path, "input_ids", key) for key in ("label", ANSWER_SPANS)):
        return None
    named = arrays.read_arrays(path, "")
    if len({array.shape[:1] for array in named.values()}) > 1:
        raise InputError(f"the arrays of {path} hold different numbers of rows")

    def record(index: int) -> dict[str, Any]:
        values = {name: array[index].tolist() for name, array in named.items()}
        for key in ("label", "label_number"):
            if isinstance(values.get(key), str):
                values[key] = label_from_cell(values[key])
        return values

    records = map(record, range(len(named["input_ids"])))
    return spooled_rows(records, str(path), inputs.describe(role, path))


def _token_rows(given: Rows, package: Package, function: str | None) -> Samples:
    layout = token_layout(package, function)
    encoder = partial(tokenizing.text_encoder, package)
    rows = own_rows(given, layout.fingerprint, encoder, layout.context)
    rows.require_model(layout.vocab_size, layout.fingerprint)
    if cut := sum(sum(row.attention_mask) > layout.context for row in rows):
        warn(f"{cut:,} of {len(rows):,} rows in {rows.name} are cut to {layout.context:,} tokens")
    return Samples(
        rows.name,
        rows.source,
        True,
        len(rows),
        rows.__getitem__,
        lambda index: f"{rows.name}, row {index + 1}",
        given,
    )


def _holds_named_inputs(path: Path) -> bool:
    """Whether the first line has whole input tensors, where a token row has flat lists."""
    with _text(path.open("rb"), path) as file:
        line = next(filter(str.strip, iter(lambda: file.readline(MAX_ROW_BYTES), "")), "")
    try:
        record = files.parse_json_object(line, path)
    except ToolError:
        return False
    record.pop(ANSWER_SPANS, None)
    return any(isinstance(v, list) and v and isinstance(v[0], list) for v in record.values())


def _text(file: IO[bytes], path: Path) -> IO[str]:
    """The stream as seekable text."""
    if not file.seekable():
        spool = tempfile.TemporaryFile()  # noqa: SIM115
        shutil.copyfileobj(file, spool)
        file = spool
    return open_json_lines(file, str(path))


@dataclass(frozen=True)
class _Reader:
    function: Function
    role: str
    resize: str

    def images(self, path: Path) -> Samples:
        required = [f for f in self.function.inputs.values() if not f.optional]
        if [feature.kind for feature in required] != ["image"]:
            raise InputError(
                f"{path} is {'a folder' if path.is_dir() else 'an image'}, which suits a model "
                f"with one image input; this one takes {', '.join(self.function.inputs)}. "
                "Give its inputs by name, in an .npz or JSON Lines file"
            )
        found = [path]
        if path.is_dir():
            visible = [
                file
                for file in sorted(path.rglob("*"))
                if file.is_file() and not any(p[0] == "." for p in file.relative_to(path).parts)
            ]
            found = [file for file in visible if file.suffix.lower() in images.SUFFIXES]
            if found and (others := sorted(set(visible) - set(found))):
                warn(
                    f"left out {len(others):,} of the files in {path}, such as {others[0].name}: "
                    f"only {', '.join(images.SUFFIXES)} are read"
                )
        if not found:
            raise InputError(f"{path} holds no images ({', '.join(images.SUFFIXES)})")
        return self._samples(
            str(path),
            inputs.describe(self.role, path),
            len(found),
            lambda index: {required[0].name: found[index]},
            lambda index: str(found[index]),
        )

    def arrays(self, path: Path) -> Samples:
        with path.open("rb") as file:
            files.refuse_lfs_pointer(file.read(64), path)
        named = arrays.read_arrays(path, next(iter(self.function.inputs), ""))
        try:
            count, read = arrays.split(named, self.function.inputs)
        except InputError as error:
            raise InputError(f"{path}: {error}") from error
        source = inputs.describe(self.role, path)
        return self._samples(str(path), source, count, read, lambda i: f"{path}, sample {i + 1}")

    def json_lines(self, path: Path, piped: bool) -> Samples:
        file = _text(inputs.stdin_bytes() if piped else path.open("rb"), path)
        lines: list[tuple[int, int]] = []
        digest, start = hashlib.sha256(), 0
        for number, line in enumerate(iter(lambda: file.readline(MAX_ROW_BYTES + 1), ""), 1):
            if len(line) > MAX_ROW_BYTES:
                raise InputError(
                    f"{path}, line {number} is longer than the {MAX_ROW_BYTES >> 20} MiB limit; "
                    "use an .npz file"
                )
            if line.strip():
                lines.append((number, start))
            digest.update(line.encode())
            start = file.tell()
        if piped and not lines:
            raise InputError(inputs.NOTHING_UPSTREAM)

        def label(index: int) -> str:
            return f"{path}, line {lines[index][0]}"

        def read(index: int) -> dict[str, Any]:
            file.seek(lines[index][1])
            line = file.readline()
            try:
                record = files.parse_json_object(line, label(index))
            except ToolError as error:
                raise InputError(f"{error}; give one object of inputs on each line") from error
            return {n: path.parent / v if isinstance(v, str) else v for n, v in record.items()}

        if not piped:
            weakref.finalize(read, file.close)
        source = Input(self.role, sha256=digest.hexdigest())
        if not piped and path.is_file():
            source = inputs.describe(self.role, path)
        return self._samples(str(path), source, len(lines), read, label)

    def _samples(
        self,
        name: str,
        source: Input,
        count: int,
        read: Callable[[int], Mapping[str, Any]],
        label: Callable[[int], str],
    ) -> Samples:
        def checked(index: int) -> dict[str, Any]:
            raw = read(index)
            try:
                sample = {key: self._value(key, value) for key, value in raw.items()}
                check_inputs(self.function, sample)
            except InputError as error:
                where = "" if label(index) in str(error) else f"{label(index)}: "
                raise InputError(f"{where}{error}") from error
            return sample

        if not count:
            raise InputError(f"{name} holds no samples")
        checked(0)  # data for another model is refused before any slow work
        return Samples(name, source, False, count, checked, label)

    def _value(self, name: str, value: Any) -> Any:
        feature = self.function.inputs.get(name)
        if feature is None:
            return value
        if feature.kind == "image" and isinstance(value, Path):
            return images.read_image(value, feature, self.resize)
        try:
            array = np.asarray(value)
        except ValueError as error:
            raise InputError(f"input {name!r} has rows of different lengths") from error
        if feature.kind == "image" and array.dtype.kind in "iuf":
            return images.from_pixels(array, feature, self.resize)
        # A single sample may leave out its batch axis.
        batched = not feature.accepts(array.shape) and feature.accepts((1, *array.shape))
        return array[None] if batched else array
