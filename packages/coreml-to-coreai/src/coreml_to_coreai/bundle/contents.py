"""A Core AI bundle's metadata and tokenizer."""

from pathlib import Path
from typing import Any

from ckpt_run.model.bundles import METADATA, TOKENIZER_DIR, is_licence
from ckpt_run.tokenizer.bundling import BUNDLED_FILES
from coreml_run import token_layout
from coreml_run.mlpackage.package import Package
from coreml_run.publishing.names import bundle_name
from coreml_to_coreai.planning.source import is_language_model
from manifest_common import ToolError
from manifest_common.disk.files import read_json_object
from manifest_common.disk.hashing import list_files
from manifest_common.model.layout import matching
from manifest_common.model.source_card import README

KIND = "coreai-bundle"
MINIMUM_OS = "iOS27"
SUFFIX = ".aimodel"


def name_of(package: Package) -> str:
    return bundle_name(Path(package.path or "model").stem)


def bundle_metadata(package: Package) -> dict[str, Any]:
    name, bundle = name_of(package), package.bundle
    about: dict[str, Any] = {**bundle.metadata} if bundle else {}
    if is_language_model(package):
        about = {"metadata_version": "0.2", "kind": "llm", "name": name}
        about["language"] = _language(package, name)
    else:
        about |= {"runtime": "coreai", "bundle_name": name, "minimum_os": MINIMUM_OS}
    if bundle and bundle.tokenizer_dir:
        about["tokenizer_dir"] = TOKENIZER_DIR
    return about | {"assets": {"main": name + SUFFIX}}


def _language(package: Package, name: str) -> dict[str, Any]:
    """As `LanguageConfig` of coreai-models reads it."""
    layout = token_layout(package)
    return {
        "tokenizer": package.metadata.get("co.huggingface.exporters.name", name),
        "vocab_size": package.function().types[layout.output].shape[-1],
        "max_context_length": layout.context,
        "embedded_tokenizer": True,
        "function_map": {"main": [package.default_function]},
    }


def is_own_folder(folder: Path) -> bool:
    """Whether a folder is a Core AI bundle and nothing more, so that `--force` may replace it."""
    try:
        asset = read_json_object(folder / METADATA)["assets"]["main"]
    except (ToolError, LookupError, TypeError):
        return False
    names = list_files(folder)
    own = {METADATA, README, *matching(names, [f"{TOKENIZER_DIR}/{n}" for n in BUNDLED_FILES])}
    return all(name in own or name.startswith(f"{asset}/") or is_licence(name) for name in names)
