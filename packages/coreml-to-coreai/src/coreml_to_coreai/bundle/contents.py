"""A Core AI bundle's metadata and tokenizer."""

import json
from pathlib import Path
from typing import Any

from tokenizers import Tokenizer

from ckpt_run.model.bundles import METADATA, TOKENIZER_DIR, is_licence
from ckpt_run.tokenizer.bundling import BUNDLED_FILES, TOKEN_DECODER
from coreml_run import token_layout
from coreml_run.mlpackage.layout import Bundle
from coreml_run.mlpackage.package import Package
from coreml_run.publishing.bundles import carried_tokenizer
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
_CONFIG = "tokenizer_config.json"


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


def tokenizer_files(package: Package) -> dict[str, bytes]:
    if package.bundle is None:
        return {}
    files = carried_tokenizer(package.bundle)
    if is_language_model(package):
        files[_CONFIG] = _with_stop_tokens(package.bundle, files)
    files.pop(TOKEN_DECODER, None)
    return files


def _with_stop_tokens(bundle: Bundle, files: dict[str, bytes]) -> bytes:
    """Apple's engine ends a reply at each of the `additional_special_tokens`.

    Beside those it knows only a few usual ones. So the list must have each of the model's stop
    tokens, and no mark of a tool call or a thought.
    """
    tokenizer = Tokenizer.from_buffer(files["tokenizer.json"])
    stops = map(tokenizer.id_to_token, bundle.metadata.get("eos_token_ids") or ())
    config = json.loads(files[_CONFIG])
    config["additional_special_tokens"] = [token for token in stops if token is not None]
    return json.dumps(config, indent=2).encode() + b"\n"


def is_own_folder(folder: Path) -> bool:
    """Whether a folder is a Core AI bundle and nothing more, so that `--force` may replace it."""
    try:
        asset = read_json_object(folder / METADATA)["assets"]["main"]
    except (ToolError, LookupError, TypeError):
        return False
    names = list_files(folder)
    own = {METADATA, README, *matching(names, [f"{TOKENIZER_DIR}/{n}" for n in BUNDLED_FILES])}
    return all(name in own or name.startswith(f"{asset}/") or is_licence(name) for name in names)
