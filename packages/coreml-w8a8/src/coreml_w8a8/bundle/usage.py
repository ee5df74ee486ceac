"""The part of a bundle's README that says how to call this very package, with the Swift for it."""

from __future__ import annotations

import json
import shlex
from collections.abc import Mapping
from itertools import groupby
from string import Template
from typing import TYPE_CHECKING, Any

from coreml_run.publishing.card import escape
from coreml_run.publishing.swift import LIBRARY, SYSTEMS, literal
from coreml_w8a8.bundle import swift_tokenizer

if TYPE_CHECKING:
    from ckpt_run.tokenizer.framing import Frame
    from ckpt_run.tokenizer.loading import ModelTokenizer

_SAMPLE = "Where's my café order, no. 42?"
_LISTED = 12

_COMMON = """\
import CoreML
${imports}
struct Info: Decodable {
    let labels: [String]?
    let prompt: String
    let prompts: [String: String]
}

// `bundle` is the URL of this folder.
let info = try JSONDecoder().decode(
    Info.self, from: Data(contentsOf: bundle.appendingPathComponent("metadata.json")))
let model = try MLModel(contentsOf: bundle.appendingPathComponent($compiled))
${loading}
/// A text's token ids, without special tokens.
func tokens(_ text: String) -> [Int32] {
    $tokenize
}

struct Prediction {
    let ids: [Int32]
    /// Where the tokens of the last text are in `ids`.
    let text: Range<Int>
    let outputs: MLFeatureProvider

    func values(_ name: String) -> [Float] {
        MLShapedArray<Float>(converting: outputs.featureValue(for: name)!.multiArrayValue!).scalars
    }
}

/// Runs a text, or a pair. What passes $sequence_length tokens is cut, from the longer text first.
func predict(_ text: String, _ second: String? = nil, prompt: String? = nil) throws -> Prediction {
    var a = tokens((prompt ?? info.prompt) + text), b = second.map(tokens) ?? []
    let room = second == nil ? $single_room : $pair_room
    let shorter = min(a.count, b.count, room / 2), firstIsLonger = a.count > b.count
    a = Array(a.$keep(firstIsLonger ? room - shorter : shorter))
    b = Array(b.$keep(firstIsLonger ? shorter : room - shorter))
    let parts: [[Int32]] = second == nil ? $single : $pair
    let ids = Array(parts.joined())
${types}\
    let length = $sequence_lengths.first { $$0 >= ids.count }!
    func padded(_ values: [Int32], with filler: Int32) -> MLMultiArray {
        let scalars = values + [Int32](repeating: filler, count: length - values.count)
        return MLMultiArray(MLShapedArray(scalars: scalars, shape: [1, length]))
    }
    let inputs = try MLDictionaryFeatureProvider(dictionary: [
        "input_ids": padded(ids, with: $pad_token_id),
        "attention_mask": padded(ids.map { _ in 1 }, with: 0),
${type_input}\
    ])
    let end = ids.count - $closing
    let start = end - (second == nil ? a.count : b.count)
    return Prediction(ids: ids, text: start..<end, outputs: try model.prediction(from: inputs))
}

"""
_TYPES = """\
    let partTypes: [Int32] = second == nil ? {} : {}
    let types = zip(parts, partTypes).flatMap {{ [Int32](repeating: $1, count: $0.count) }}
"""
_TYPE_INPUT = '        "token_type_ids": padded(types, with: 0),\n'

_CALLS = {
    "embed": """\
/// $embedding_width numbers. `prompt` is one of the values of `info.prompts`.
func embed(_ text: String, prompt: String? = nil) throws -> [Float] {
    try predict(text, prompt: prompt).values("embedding")
}
""",
    "classify": """\
/// Each label's $meaning, the highest first.
func classify(_ text: String, _ second: String? = nil) throws -> [(label: String, score: Float)] {
    let logits = try predict(text, second).values("logits")
    $scores
    let named = zip(info.labels!, scores).map { (label: $$0, score: $$1) }
    return named.sorted { $$0.score > $$1.score }
}
""",
    "classify-tokens": """\
/// The likeliest label of each of a text's tokens.
func classifyTokens(_ text: String) throws -> [(id: Int32, label: String)] {
    let result = try predict(text), logits = result.values("logits"), labels = info.labels!
    return result.text.map { token in
        let row = token * labels.count
        let best = labels.indices.max { logits[row + $$0] < logits[row + $$1] }!
        return (id: result.ids[token], label: labels[best])
    }
}
""",
    "answer": """\
/// The token ids of the likeliest answer in `context`, of up to 30 tokens.
func answer(_ question: String, in context: String) throws -> [Int32] {
    let result = try predict(question, context)
    let starts = result.values("start_logits"), ends = result.values("end_logits")
    var best = (score: -Float.infinity, span: 0..<0)
    for start in result.text {
        for end in start..<min(start + 30, result.text.upperBound) {
            let score = starts[start] + ends[end]
            if score > best.score { best = (score: score, span: start..<(end + 1)) }
        }
    }
    return Array(result.ids[best.span])
}
""",
}
_SOFTMAX = """\
let top = logits.max()!, odds = logits.map { exp($0 - top) }, sum = odds.reduce(0, +)
    let scores = odds.map { $0 / sum }"""
# By what follows the logits: what a score is, and the Swift for it.
_SCORES = {
    None: ("raw score", "let scores = logits"),
    "sigmoid": ("probability", "let scores = logits.map { 1 / (1 + exp(-$0)) }"),
    "softmax": ("probability", _SOFTMAX),
    "tanh": ("score", "let scores = logits.map { tanh($0) }"),
}


def usage(metadata: Mapping[str, Any], tokenizer: ModelTokenizer) -> str:
    name = metadata["bundle_name"]
    rules = json.loads(tokenizer.backend.to_str())
    lacking = swift_tokenizer.obstacle(rules)
    if lacking:
        advice = (
            f"{LIBRARY} cannot load this tokenizer: it lacks {lacking}. Fill in `tokens` with "
            "another reader of `tokenizer/tokenizer.json`."
        )
    else:
        advice = f"The code needs the products `Hub` and `Tokenizers` of {LIBRARY}."
    if not lacking and swift_tokenizer.approximates(rules):
        advice += " That library normalizes by NFKC, so rare characters may get other tokens."
    sample = _SAMPLE.lower() if metadata["lower_case"] else _SAMPLE
    ids = tokenizer.backend.encode(sample, add_special_tokens=False).ids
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
        f'{advice} `tokens("{_SAMPLE}")` must give `{ids}`.',
        f"```swift\n{_swift(metadata, tokenizer, None if lacking else rules)}```",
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
        f"Task: {metadata['task']}, for {SYSTEMS[metadata['minimum_os']]} and later",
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


def _swift(
    metadata: Mapping[str, Any], tokenizer: ModelTokenizer, rules: Mapping[str, Any] | None
) -> str:
    """Labels and prompts are read from `metadata.json`, so none of their text is in the code."""
    text = "text.lowercased()" if metadata["lower_case"] else "text"
    tokenize = f"tokenizer.tokenize(text: {text}).map {{ Int32(tokenizer.convertTokenToId($0)!) }}"
    fields: dict[str, Any] = {
        "imports": "import Hub\nimport Tokenizers\n" if rules else "",
        "loading": swift_tokenizer.loading(rules) if rules else "",
        "tokenize": tokenize if rules else f'fatalError("Tokenize \\({text}) here")',
        "compiled": literal(f"{metadata['bundle_name']}.mlmodelc"),
        "keep": "suffix" if metadata["truncation_side"] == "left" else "prefix",
        "types": "",
        "type_input": "",
    }
    one, two = len(tokenizer.single.specials[-1]), len(tokenizer.pair.specials[-1])
    fields["closing"] = one if one == two else f"(second == nil ? {one} : {two})"
    kinds = []
    for key, frame in (("single", tokenizer.single), ("pair", tokenizer.pair)):
        parts = _parts(frame)
        fields[key] = f"[{', '.join(code for code, _ in parts)}]"
        fields[f"{key}_room"] = metadata["sequence_length"] - frame.size
        kinds.append([kind if tokenizer.makes_type_ids else 0 for _, kind in parts])
    if "token_type_ids" in metadata["input_names"]:
        fields |= {"types": _TYPES.format(*kinds), "type_input": _TYPE_INPUT}
    fields["meaning"], fields["scores"] = _SCORES[_activation(metadata)]
    return Template(_COMMON + _CALLS[metadata["task"]]).substitute(metadata, **fields)


def _activation(metadata: Mapping[str, Any]) -> str | None:
    if metadata["activation"]:
        return str(metadata["activation"])
    if metadata["problem_type"] == "multi_label_classification":
        return "sigmoid"
    if metadata["problem_type"] == "regression" or len(metadata["labels"] or ()) == 1:
        return None
    return "softmax"


def _parts(frame: Frame) -> list[tuple[str, int]]:
    """The runs of special tokens and the texts `a` and `b`, in Swift, each with its token type."""
    parts = []
    for at, (ids, types) in enumerate(zip(frame.specials, frame.special_types, strict=True)):
        for kind, run in groupby(zip(ids, types, strict=True), lambda pair: pair[1]):
            parts.append((str([token for token, _ in run]), kind))
        if at < len(frame.text_types):
            parts.append(("ab"[at], frame.text_types[at]))
    return parts
