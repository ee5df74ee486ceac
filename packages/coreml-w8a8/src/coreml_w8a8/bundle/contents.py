"""Write the files around an encoder's package."""

from __future__ import annotations

from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from tokenizers import Tokenizer

from ckpt_run.tokenizer.loading import ModelTokenizer
from coreml_w8a8.bundle.usage import usage
from manifest_common.disk.files import write_json
from manifest_common.model.layout import CONFIG, TOKENIZER_FILES
from manifest_common.model.shards import copy_files
from manifest_common.publishing.card import Step, write_card

_TOKENIZER_DIR = "tokenizer"
_PIPELINES = {
    "answer": "question-answering",
    "classify": "text-classification",
    "classify-tokens": "token-classification",
    "embed": "feature-extraction",
}


def write_bundle(
    package: Path,
    model_id: str,
    described: Mapping[str, Any],
    tokenizer: ModelTokenizer,
    step: Step,
) -> None:
    """`package` is already in the bundle's folder."""
    folder = package.parent
    names = {"runtime": "coreml", "model_id": model_id, "bundle_name": package.stem}
    metadata = {**names, **described, "tokenizer_dir": _TOKENIZER_DIR}
    write_json(folder / "metadata.json", metadata)
    _write_tokenizer(tokenizer, folder / _TOKENIZER_DIR)
    write_card(
        folder,
        step,
        source=tokenizer.source,
        title=package.stem,
        pipeline=_PIPELINES[metadata["task"]],
        usage=usage(metadata, tokenizer),
    )


def _write_tokenizer(tokenizer: ModelTokenizer, folder: Path) -> None:
    """An app reads `tokenizer.json` alone, so that is rewritten if other files overrule it."""
    copy_files(tokenizer.source, tokenizer.source.side_files((*TOKENIZER_FILES, CONFIG)), folder)
    file, whole = folder / "tokenizer.json", tokenizer.backend.to_str()
    with suppress(Exception):  # tokenizers raises the base class, also for a missing file
        copied = Tokenizer.from_file(str(file))
        copied.no_padding()
        copied.no_truncation()
        if copied.to_str() == whole:
            return
    file.write_bytes(whole.encode())
