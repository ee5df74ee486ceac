"""Read rows back from an `.npz` file."""

import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from ckpt_run.sources.textfiles import check_expansion
from manifest_common import ToolError
from manifest_common.artifacts.rows import ANSWER_SPANS

_ARRAYS = ("input_ids", "attention_mask", "token_type_ids")
_FREE_BYTES = 256 << 20  # padding shrinks a thousand times


def read_npz(path: Path, labelled: bool = False) -> Iterator[dict[str, Any]]:
    problem = f"{path} is not an .npz that holds integer input_ids of shape [rows, length]"
    try:
        with path.open("rb") as file, np.load(file, allow_pickle=False) as archive:
            if (size := sum(member.file_size for member in archive.zip.infolist())) > _FREE_BYTES:
                check_expansion(str(path), path.stat().st_size, size)
            arrays = {name: archive[name] for name in _ARRAYS if name in archive}
            beside = (ANSWER_SPANS, "label") if labelled else (ANSWER_SPANS,)
            others = {name: archive[name] for name in beside if name in archive}
        ids = arrays["input_ids"]
    except (ValueError, KeyError, EOFError, TypeError, zipfile.BadZipFile) as error:
        raise ToolError(problem) from error
    if ids.ndim != 2 or ids.dtype.kind not in "iu":
        raise ToolError(problem)
    if any(array.shape != ids.shape for array in arrays.values()) or any(
        array.shape[:1] != ids.shape[:1] for array in others.values()
    ):
        raise ToolError(f"the arrays of {path} differ in shape")
    for at in range(len(ids)):
        yield {name: array[at].tolist() for name, array in (arrays | others).items()}
