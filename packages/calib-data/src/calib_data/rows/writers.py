"""The output formats: JSON Lines, `.npz` and text."""

import json
import re
import zipfile
from collections.abc import Callable
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import orjson

from calib_data.rows.calibration_set import CalibrationSet
from ckpt_run.row_marks import MARKS
from manifest_common import UsageError
from manifest_common.artifacts.rows import ANSWER_SPANS
from manifest_common.disk.files import StrPath

Writer = Callable[[CalibrationSet, BinaryIO], None]


def write_jsonl(rows: CalibrationSet, file: BinaryIO) -> None:
    flags = orjson.OPT_SERIALIZE_NUMPY | orjson.OPT_APPEND_NEWLINE
    # Every row has every mark, so that any files of rows load as one table.
    marks = {mark: mark in rows.results["marks"] for mark in MARKS}
    for row, spans in zip(rows.rows, rows.answer_spans(), strict=True):
        record = rows.row_arrays(row) | (row.labelled or {}) | {ANSWER_SPANS: spans} | marks
        file.write(orjson.dumps(record, option=flags))


def write_npz(rows: CalibrationSet, file: BinaryIO) -> None:
    arrays: dict[str, Any] = rows.arrays()
    if any(row.answers for row in rows.rows):
        arrays[ANSWER_SPANS] = rows.answer_spans()
    for key in ("label", "label_number"):
        labels = [(row.labelled or {}).get(key) for row in rows.rows]
        if None not in labels:
            numbers = all(isinstance(label, int | float) for label in labels)
            arrays[key] = np.array(labels if numbers else list(map(_cell, labels)))
    with zipfile.ZipFile(file, "w") as archive:
        for name, array in arrays.items():
            # A bare ZipInfo has a fixed date, so the same rows give the same bytes.
            with archive.open(zipfile.ZipInfo(f"{name}.npy"), "w", force_zip64=True) as member:
                np.save(member, array, allow_pickle=False)


def write_text(rows: CalibrationSet, file: BinaryIO) -> None:
    """llama.cpp tokenizes the file again and adds the BOS itself, so the frame is left out."""
    opening, closing = rows.tokenizer.single.specials
    bodies = []
    for row in rows.rows:
        ids = row.ids.tolist()
        start = len(opening) if ids[: len(opening)] == opening else 0
        stop = len(ids) - len(closing) if ids[len(ids) - len(closing) :] == closing else len(ids)
        bodies.append(ids[start:stop])
    if rows.packed:  # a row's end may fall inside a character
        bodies = [[token for body in bodies for token in body]]
    labels = rows.labels
    for at, body in enumerate(bodies):
        text = rows.tokenizer.decode(body).replace("\ufffd", "").removesuffix("\n")
        if labels:  # a line of two cells
            text = "\t".join(re.sub(r"[\t\r\n]", " ", cell) for cell in (text, _cell(labels[at])))
        file.write(text.encode() + b"\n")


def _cell(label: Any) -> str:
    return label if isinstance(label, str) else json.dumps(label, ensure_ascii=False)


_WRITERS: dict[str, Writer] = {".jsonl": write_jsonl, ".npz": write_npz, ".txt": write_text}


def writer_for(path: StrPath) -> Writer:
    if writer := _WRITERS.get(Path(path).suffix.lower()):
        return writer
    raise UsageError(
        f"{path}: the output's name must end in .jsonl, .npz or .txt; without -o, rows go to stdout"
    )
