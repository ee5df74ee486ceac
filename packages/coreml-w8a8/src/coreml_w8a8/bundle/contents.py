"""Write the files around an encoder's package."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from tokenizers import Tokenizer

from ckpt_run.tokenizer.bundling import tokenizer_files
from ckpt_run.tokenizer.loading import ModelTokenizer
from coreml_run.publishing.card import Step, write_card
from coreml_w8a8.bundle.usage import usage
from manifest_common.disk.files import write_json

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
    files, whole = tokenizer_files(tokenizer), tokenizer.backend.to_str()
    del files["token_decoder.json"]  # an encoder gives no tokens
    stored = Tokenizer.from_buffer(files["tokenizer.json"])
    stored.no_padding()
    stored.no_truncation()
    if stored.to_str() != whole:
        files["tokenizer.json"] = whole.encode()
    for name, data in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(data)
