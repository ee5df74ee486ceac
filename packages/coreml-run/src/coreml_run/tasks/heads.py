"""What a package's outputs mean, as its metadata and its graph tell it."""

from __future__ import annotations

import json
from collections import Counter

from ckpt_run.measuring.heads import PROBLEM_TYPES, Head, Scoring
from ckpt_run.measuring.ranking import SIMILARITIES
from ckpt_run.model.searching import Prompts, SearchSettings
from coreml_run.errors import PackageError
from coreml_run.feeding.outputs import classes, is_per_token
from coreml_run.feeding.tokenizing import saved_prompts
from coreml_run.feeding.tokens import token_layout
from coreml_run.mlpackage import metadata
from coreml_run.mlpackage.package import Package


def read_head(
    package: Package, function: str | None, task: str | None = None, output: str | None = None
) -> Head:
    """`task` and `output` are for a caller who knows them from the checkpoint."""
    layout, graph = token_layout(package, function), package.function(function)
    task, output = task or package.metadata.get(metadata.TASK), output or layout.output
    tables = [name for name, feature in graph.outputs.items() if feature.kind == "dictionary"]
    names = saved_labels(package)
    per_token = is_per_token(graph, layout, output) or output in layout.scalar_outputs
    if tables:
        task, output, names = "classify", tables[0], list(map(str, classes(graph, tables[0])))
    elif not task and graph.outputs.keys() >= {*metadata.ANSWER_OUTPUTS}:
        task = "answer"
    elif not (task or layout.is_language_model or per_token):
        task = "classify" if "logits" in output.lower() else "embed"
    if task in ("classify", "classify-tokens") and not tables:
        width = (graph.types[output].shape or (1,))[-1] or len(names)
        names = names if len(names) == width else list(map(str, range(width)))
    return Head(task, output, names, scoring_of(package, function, output))


def scoring_of(package: Package, function: str | None, output: str) -> Scoring | None:
    """What the package says of an output, by its graph or its metadata."""
    graph = package.function(function)
    if graph.outputs[output].kind == "dictionary" and graph.activation(output) == "sigmoid":
        return "sigmoid"
    declared = package.metadata.get(metadata.PROBLEM_TYPE)
    if declared and declared not in PROBLEM_TYPES:
        raise PackageError(
            f"{package.name}: the metadata {metadata.PROBLEM_TYPE} is {declared!r}, "
            f"not one of {', '.join(PROBLEM_TYPES)}"
        )
    return PROBLEM_TYPES.get(declared or "")


def similarity_of(package: Package) -> str:
    if (name := package.metadata.get(metadata.SIMILARITY, "cosine")) not in SIMILARITIES:
        raise PackageError(f"{package.name} has the unknown similarity {name!r}")
    return name


def search_settings(package: Package) -> SearchSettings:
    prompts = Prompts.among(saved_prompts(package), package.metadata.get(metadata.PROMPT, ""))
    return SearchSettings(prompts, similarity_of(package))


def saved_labels(package: Package) -> list[str]:
    try:
        labels = json.loads(package.metadata.get(metadata.LABELS, "[]"))
    except (ValueError, RecursionError):
        labels = None
    if not isinstance(labels, list):
        raise PackageError(f"{package.name}: the metadata {metadata.LABELS} is not a JSON list")
    return [str(label) for label in labels]


def distinct(names: list[str]) -> list[str]:
    """Names that several classes share get the index too: `other (2)`."""
    while len(counts := Counter(names)) < len(names):
        names = [f"{name} ({i})" if counts[name] > 1 else name for i, name in enumerate(names)]
    return names
