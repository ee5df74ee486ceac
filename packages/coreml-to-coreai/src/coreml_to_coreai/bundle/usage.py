"""The part of a bundle's card that says how to call it."""

import re

from coreml_run.mlpackage.graph import Function
from coreml_run.mlpackage.package import Package
from coreml_run.publishing.card import escape
from coreml_to_coreai.planning.source import is_language_model
from manifest_common.disk.files import member
from manifest_common.model.source_card import README

_NEEDS = "It needs iOS 27 or macOS 27. Corefit has not run it on a device."
_LANGUAGE_MODEL = f"""\
## Use it in an app

This folder is a language bundle for the dynamic engine of Apple's
[coreai-models](https://github.com/apple/coreai-models).
{_NEEDS}
Add that package's product `CoreAILM`, and ship the whole folder:

```swift
import CoreAILanguageModels
import Foundation
import FoundationModels

func answer(_ question: String, bundle: URL) async throws -> String {{
    let model = try await CoreAILanguageModel(resourcesAt: bundle)
    return try await LanguageModelSession(model: model).respond(to: question).content
}}
```
"""


def usage(package: Package, asset: str) -> str:
    if is_language_model(package):
        return _LANGUAGE_MODEL
    lines = ["## Use it in an app", "", f"Load {escape(asset)} with Core AI. {_NEEDS}"]
    if package.bundle and package.bundle.tokenizer_dir:
        lines.append("`metadata.json` says how to turn a text into its inputs, with `tokenizer/`.")
    lines += ["", "| Function | Role | Name | Type | Shape |", "|---|---|---|---|---|"]
    for name in package.functions:
        lines += _rows(package.function(name))
    return "\n".join(lines)


def _rows(function: Function) -> list[str]:
    rows = []
    roles = {"input": function.inputs, "state": function.states, "output": function.outputs}
    for role, features in roles.items():
        for name, feature in features.items():
            declared = function.types[name]
            sizes = ", ".join("?" if size is None else str(size) for size in declared.shape)
            shape = feature.describe_shape() if role == "input" and "?" in sizes else f"[{sizes}]"
            cells = (function.name, role, name, declared.dtype, shape)
            rows.append(f"| {' | '.join(map(escape, cells))} |")
    return rows


def pipeline_of(package: Package) -> str | None:
    """The Hub's name for its task, as the source's card has it."""
    if not (package.bundle and (package.bundle.path / README).is_file()):
        return None
    card = member(package.bundle.path, README).read_text("utf-8", errors="replace")
    found = re.search(r"^pipeline_tag: ([a-z-]+)$", card, re.MULTILINE)
    return found[1] if found else None
