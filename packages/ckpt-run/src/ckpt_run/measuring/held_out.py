"""The rows that judge a cut vocabulary.

They are the user's text, so they lie beside the checkpoint: a folder gets published, and a manifest
is copied into every later one.
"""

import hashlib
import json
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tokenizers import Tokenizer

from ckpt_run.measuring.lineage import Gone
from ckpt_run.tokenizer.spelling import ids_of
from manifest_common import Row, ToolError
from manifest_common.artifacts.rows import ANSWER_SPANS, answer_spans
from manifest_common.manifest import Input

KEY = "held_out"  # in the results of the step that made the cut
SUFFIX = ".held-out.jsonl"
_SIDES = ("original", "cut")

Pair = tuple[Row, Row]
Spelled = dict[str, Any]  # a side of a record: pieces, their token types, and any answers


@dataclass(frozen=True)
class HeldOut:
    path: Path
    sha256: str

    @classmethod
    def of(cls, step: Input) -> "HeldOut":
        """`step` is a cut with its manifest."""
        assert step.manifest
        folder = (step.path or step.manifest.output.path).resolve()
        return cls(path_beside(folder), str(step.manifest.results[KEY].get("sha256")))


def path_beside(checkpoint: Path) -> Path:
    return checkpoint.with_name(checkpoint.name + SUFFIX)


def is_held_out_file(path: Path) -> bool:
    start = f'{{"{_SIDES[0]}": {{"pieces": '.encode()
    if not path.is_file():
        return False
    with path.open("rb") as file:
        return file.read(len(start)) == start


def spelled(row: Row, tokenizer: Tokenizer) -> Spelled:
    """Pieces and not ids, which mean another token after each cut."""
    pieces = list(filter(None, map(tokenizer.id_to_token, row.input_ids)))
    side = {"pieces": pieces, "types": row.token_type_ids}
    return side | {ANSWER_SPANS: row.answers} if row.answers else side


def write_pairs(path: Path, pairs: Iterable[tuple[Spelled, Spelled]]) -> HeldOut:
    """Write each row as the original spells it and as the cut does."""
    records = [dict(zip(_SIDES, pair, strict=True)) for pair in pairs]
    path.write_bytes(data := "".join(json.dumps(record) + "\n" for record in records).encode())
    return HeldOut(path, hashlib.sha256(data).hexdigest())


def read_pairs(file: HeldOut, original: Tokenizer, cut: Tokenizer) -> list[Pair]:
    path = file.path
    data = path.read_bytes() if path.is_file() else b""
    if hashlib.sha256(data).hexdigest() != file.sha256:
        raise Gone(f"{path.name}, which judges the cut vocabulary, has moved or changed")

    def row(line: bytes, side: str, tokenizer: Tokenizer) -> Row:
        record = json.loads(line)[side]
        if len(ids := ids_of(record["pieces"], tokenizer)) < len(record["pieces"]):
            raise ToolError(f"{path.name} was held out for another pair of tokenizers")
        answers = answer_spans(record.get(ANSWER_SPANS), path.name)
        return Row(ids, [1] * len(ids), record["types"], answers=answers)

    lines = data.splitlines()
    return [(row(line, _SIDES[0], original), row(line, _SIDES[1], cut)) for line in lines]
