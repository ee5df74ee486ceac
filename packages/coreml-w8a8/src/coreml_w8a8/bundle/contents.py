"""Write the files around an encoder's package."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ckpt_run.model.bundles import TOKENIZER_DIR
from ckpt_run.step import Draft
from ckpt_run.tokenizer.bundling import TOKEN_DECODER, tokenizer_files
from ckpt_run.tokenizer.loading import ModelTokenizer
from coreml_run.publishing import bundles, swift
from coreml_run.publishing.card import write_card
from coreml_w8a8.bundle.description import for_clients
from coreml_w8a8.bundle.usage import usage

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
    draft: Draft,
) -> None:
    """`package` is already in the bundle's folder."""
    folder = package.parent
    names = {"runtime": "coreml", "model_id": model_id, "bundle_name": package.stem}
    metadata = {**names, **described, "tokenizer_dir": TOKENIZER_DIR}
    metadata |= for_clients(described, tokenizer) | swift.tokenizer_metadata(tokenizer)
    bundles.write_bundle(folder, metadata, _tokenizer_files(tokenizer), with_swift=True)
    write_card(
        folder,
        draft,
        source=tokenizer.source,
        title=package.stem,
        pipeline=_PIPELINES[metadata["task"]],
        usage=usage(metadata),
    )


def _tokenizer_files(tokenizer: ModelTokenizer) -> dict[str, bytes]:
    files = tokenizer_files(tokenizer)
    del files[TOKEN_DECODER]  # an encoder gives no tokens
    return files
