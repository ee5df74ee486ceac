"""A package's own tokenizer and prompts."""

from __future__ import annotations

import json
from typing import TYPE_CHECKING

from ckpt_run.model.text_settings import TextSettings, tokenizer_source
from coreml_run.errors import PackageError
from coreml_run.mlpackage import metadata
from coreml_run.mlpackage.package import Package
from manifest_common.artifacts import inputs
from manifest_common.disk.files import StrPath
from manifest_common.errors import InputError, ToolError
from manifest_common.model.source import ModelSource, locate_model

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
