"""The part of a bundle's README that says how to call this very package."""

from __future__ import annotations

import shlex
from collections.abc import Mapping
from typing import Any

from coreml_run.publishing import swift
from coreml_run.publishing.card import escape

_LISTED = 12
_EXAMPLES = {
    "embed": """\
let embedder = try await Embedder(bundle: bundle)
let vector = try await embedder.embed("Some text").vector
""",
    "classify": """\
let classifier = try await Classifier(bundle: bundle)
let scores = try await classifier.classify("Some text").scores
""",
    "classify-tokens": """\
let tagger = try await Tagger(bundle: bundle)
let entities = try await tagger.tag("Some text").entities
""",
    "answer": """\
let answerer = try await Answerer(bundle: bundle)
let answer = try await answerer.answer("A question", in: "A passage").span.text
""",
}


def usage(metadata: Mapping[str, Any]) -> str:
    name = metadata["bundle_name"]
    pair = '--text "A question" --text-pair "A passage"'
    parts = (
        "## Use",
        "A Core ML text encoder. `metadata.json` describes it, and `tokenizer/` holds its "
        "tokenizer.",
        "\n".join(f"- {fact}" for fact in _facts(metadata)),
        "Inside this folder, try it on any system, or compile it on a Mac with Xcode:",
        "```sh\ncoreml-run predict . "
        + (pair if metadata["task"] == "answer" else '--text "Some text"')
        + f"\nxcrun coremlc compile {shlex.quote(f'{name}.mlpackage')} .\n```",
        swift.usage(metadata, _EXAMPLES[metadata["task"]]),
    )
    return "\n\n".join(parts)


def _facts(metadata: Mapping[str, Any]) -> list[str]:
    def listed(names: list[str]) -> str:
        shown = ", ".join(escape(name[:60]) for name in names[:_LISTED])
        if len(names) > _LISTED:
            shown += f", and {len(names) - _LISTED:,} more"
        return shown

    def coded(key: str) -> str:
        return ", ".join(f"`{name}`" for name in metadata[key])

    labels, lengths = metadata["labels"] or [], metadata["sequence_lengths"]
    shape = {
        "embed": f"[1, {metadata.get('embedding_width')}]",
        "classify": f"[1, {len(labels)}]",
        "classify-tokens": f"[1, length, {len(labels)}]",
        "answer": "[1, length]",
    }[metadata["task"]]
    facts = [
        f"Task: {metadata['task']}, for {swift.SYSTEMS[metadata['minimum_os']]} and later",
        f"Weights: {metadata['weights']}",
        f"Length: {' or '.join(map(str, lengths))} tokens, padded on the right",
        f"Inputs: {coded('input_names')}, int32 `[1, length]`",
        f"Outputs: {coded('output_names')}, float32 `{shape}`",
    ]
    if metadata["task"] == "embed":
        unit = "normalized" if metadata["normalized"] else "not normalized"
        facts.append(f"Embeddings are {unit}. Similarity: {metadata['similarity']}")
    if labels:
        facts.append(f"Labels, in order: {listed(labels)}")
    if metadata["activation"]:
        facts.append(f"A score is the {metadata['activation']} of its logit")
    if metadata["prompts"]:
        default = "one by default" if metadata["prompt"] else "none by default"
        facts.append(f"Prompts, to put before a text ({default}): {listed([*metadata['prompts']])}")
    return facts
