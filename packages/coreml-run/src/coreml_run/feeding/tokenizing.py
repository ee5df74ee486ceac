"""A package's own tokenizer, and labelled rows written again in its ids."""

from __future__ import annotations

import json
import tempfile
from collections.abc import Callable, Iterable, Mapping
from typing import TYPE_CHECKING, Any

from ckpt_run.model.text_settings import TextSettings, tokenizer_source
from coreml_run.errors import PackageError
from coreml_run.mlpackage import metadata
from coreml_run.mlpackage.package import Package
from manifest_common.artifacts import inputs
from manifest_common.artifacts.rows import TEXT_KEYS, Row, Rows
from manifest_common.disk.files import StrPath
from manifest_common.errors import InputError, ToolError
from manifest_common.manifest import Input
from manifest_common.model.source import ModelSource, locate_model
from manifest_common.terminal.console import note

if TYPE_CHECKING:
    from ckpt_run.tokenizer.texts import TextEncoder


def text_encoder(package: Package, tokenizer: StrPath | None = None) -> TextEncoder:
    """With the given model's tokenizer, the bundle's, or that of the package's checkpoint."""
    from ckpt_run.tokenizer.loading import ModelTokenizer
    from ckpt_run.tokenizer.texts import TextEncoder

    source = _source(package) if tokenizer is None else tokenizer_source(locate_model(tokenizer))
    found = ModelTokenizer(source)
    if package.metadata.get(metadata.TOKENIZER, "") not in ("", found.fingerprint):
        raise InputError(f"{found.source.name} is not the tokenizer of {package.name}")
    if metadata.TASK not in package.metadata:  # another converter's: the model's folder knows
        return TextEncoder(found)
    prompt = package.metadata.get(metadata.PROMPT, "")
    lower_case = package.metadata.get(metadata.LOWER_CASE) == "true"
    return TextEncoder(found, TextSettings(None, lower_case, prompt))


def _source(package: Package) -> ModelSource:
    from ckpt_run.measuring.lineage import nearest_checkpoint

    if package.bundle and package.bundle.tokenizer_dir:
        return ModelSource(package.bundle.tokenizer_dir)
    reason = "it is in memory"
    if package.path:
        if (beside := package.path.with_name("tokenizer")).is_dir():
            return ModelSource(beside)
        try:
            return nearest_checkpoint(inputs.describe("model", package.path)).source
        except ToolError as error:
            reason = str(error)
    raise InputError(
        f"{package.name} has no tokenizer beside it, and {reason}; "
        "convert the model to a bundle, or give `predict` a --tokenizer"
    )


def saved_prompts(package: Package) -> dict[str, str]:
    try:
        prompts = json.loads(package.metadata.get(metadata.PROMPTS, "{}"))
    except (ValueError, RecursionError):
        prompts = None
    if not isinstance(prompts, dict) or not all(isinstance(p, str) for p in prompts.values()):
        raise PackageError(f"{package.name}: the metadata {metadata.PROMPTS} is damaged")
    return prompts


def has_texts(rows: Rows) -> bool:
    return rows.labelled == len(rows) and all(row.texts for row in rows)


def own_rows(
    rows: Rows, fingerprint: str | None, encoder: Callable[[], TextEncoder], length: int
) -> Rows:
    """Labelled rows of another tokenizer are made again from their text. Others stay."""
    if not fingerprint or fingerprint == rows.fingerprint or not has_texts(rows):
        return rows
    try:
        own = encoder()
    except InputError:
        return rows  # the model's own check of them names the fix
    if not rows.fingerprint and all(_wrote(own, row.unpadded()) for row in rows):
        rows.fingerprint = fingerprint
        return rows
    note(f"the text of {rows.name} is tokenized again for {own.tokenizer.source.name}")
    return from_texts(rows, own, length)


def _wrote(encoder: TextEncoder, row: Row) -> bool:
    room = max(len(row.input_ids), encoder.tokenizer.pair.size + 2)
    return encoder.row(row.texts, room).input_ids == row.input_ids


def from_texts(rows: Rows, encoder: TextEncoder, length: int, apart: bool = False) -> Rows:
    """No longer than `length` or the rows' `--seq-len`. `apart` makes two rows of a pair."""
    built = rows.source.manifest.results.get("seq_len") if rows.source.manifest else None
    length = min(length, built) if isinstance(built, int) else length

    def record(texts: tuple[str, ...], given: Row) -> dict[str, Any]:
        row = encoder.row(texts, length)
        ids = {"input_ids": row.input_ids, "token_type_ids": row.token_type_ids}
        labels = {"label": given.label, "label_number": given.label_number}
        return ids | labels | dict(zip(TEXT_KEYS, texts, strict=False))

    records = (
        record(texts, row) for row in rows for texts in (zip(row.texts) if apart else [row.texts])
    )
    made = spooled_rows(records, rows.name, rows.source)
    made.fingerprint = encoder.tokenizer.fingerprint
    return made


def spooled_rows(records: Iterable[Mapping[str, Any]], name: str, source: Input) -> Rows:
    file = tempfile.TemporaryFile()  # noqa: SIM115
    file.writelines(json.dumps(record).encode() + b"\n" for record in records)
    return Rows(file, name, source)
