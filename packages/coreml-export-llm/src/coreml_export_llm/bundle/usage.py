"""The bundle's README: the Swift lines that load and call this very package."""

from __future__ import annotations

import json
import shlex
from collections.abc import Mapping
from string import Template
from typing import Any

_LOAD = """\
import CoreML

// `bundle` is the URL of this folder.
let url = bundle.appendingPathComponent($compiled)
let configuration = MLModelConfiguration()
configuration.computeUnits = .cpuAndGPU
let model = try MLModel(contentsOf: url, configuration: configuration)
"""

_STATEFUL = """\
let state = model.makeState()  // one for each conversation
var end = 0

/// Feeds 1 to $max_query_length more tokens, up to $sequence_length in all.
/// Returns the likeliest next one.
func feed(_ tokens: [Int32]) throws -> Int32 {
    let count = tokens.count, start = end
    end += count
    var mask = [Float16](repeating: 0, count: count * end)
    for row in 0..<count {
        for column in (start + row + 1)..<end { mask[row * end + column] = -.infinity }
    }
    let inputs = try MLDictionaryFeatureProvider(dictionary: [
        "inputIds": MLMultiArray(MLShapedArray(scalars: tokens, shape: [1, count])),
        "causalMask": MLMultiArray(MLShapedArray(scalars: mask, shape: [1, 1, count, end])),
    ])
    let outputs = try model.prediction(from: inputs, using: state)
$pick}
"""

_LOGITS = """\

/// Takes all the tokens so far, 1 to $sequence_length of them, and returns the likeliest next one.
func next(after tokens: [Int32]) throws -> Int32 {
    let count = tokens.count
    let padding = [Int32](repeating: 0, count: $sequence_length - count)
    let mask = [Int32](repeating: 1, count: count) + padding
    let shape = [1, $sequence_length]
    let inputs = try MLDictionaryFeatureProvider(dictionary: [
        "input_ids": MLMultiArray(MLShapedArray(scalars: tokens + padding, shape: shape)),
        "attention_mask": MLMultiArray(MLShapedArray(scalars: mask, shape: shape)),
    ])
    let outputs = try model.prediction(from: inputs)
$pick}
"""

_PICK = """\
    let logits = outputs.featureValue(for: "logits")!.multiArrayValue!
    let last = MLShapedArray<Float>(converting: logits)[0][count - 1].scalars
    return Int32((0..<$choices).max { a, b in last[a] < last[b] }!)
"""

_SWIFT_TRANSFORMERS = """\
import Foundation
import Generation
import Models
import Tokenizers

// `bundle` is the URL of this folder.
let folder = bundle.appendingPathComponent("tokenizer")
let tokenizer = try await AutoTokenizer.from(modelFolder: folder)
let model = try LanguageModel.loadCompiled(
    url: bundle.appendingPathComponent($compiled), tokenizer: tokenizer)
// The prompt and the answer together must fit in $sequence_length tokens.
let config = GenerationConfig(maxNewTokens: $new_tokens)
let text = try await model.generate(config: config, prompt: "Hello")
"""

_CODE = {
    "stateful": _LOAD + _STATEFUL,
    "logits": _LOAD + _LOGITS,
    "swift-transformers": _SWIFT_TRANSFORMERS,
}
_SYSTEMS = {"iOS17": "iOS 17 or macOS 14", "iOS18": "iOS 18 or macOS 15"}


def usage(metadata: Mapping[str, Any]) -> str:
    name = metadata["bundle_name"]  # already limited to letters, digits and " .-_"
    choices = min(metadata["vocab_size"], metadata["logits_width"])
    code = Template(_CODE[metadata["interface"]]).substitute(
        metadata,
        compiled=json.dumps(f"{name}.mlmodelc", ensure_ascii=False),
        pick=Template(_PICK).substitute(choices=choices),
        new_tokens=min(64, metadata["sequence_length"] // 2),
    )
    facts = [
        f"Interface: {metadata['interface']}, for {_SYSTEMS[metadata['minimum_os']]} and later",
        f"Weights: {metadata['weights']}",
        f"Context: {metadata['sequence_length']} tokens",
        f"Stop at these token ids: {', '.join(map(str, metadata['eos_token_ids'])) or 'none'}",
    ]
    if settings := metadata.get("generation"):
        facts.append(f"Decode as `generation` in `metadata.json` says: {', '.join(settings)}")
    if switch := metadata["rope_switch_length"]:
        facts.append(
            f"LongRoPE: once the text passes {switch} tokens, feed all of it again in one call, "
            "on a new state"
        )
    return (
        "## Use\n\n"
        "A Core ML language model. `metadata.json` describes it, and `tokenizer/` holds its "
        "tokenizer.\n\n" + "".join(f"- {fact}\n" for fact in facts) + "\n"
        f"If `{name}.mlmodelc` is not here yet, make it on a Mac with Xcode. Use "
        "`coreml-export-llm compile`\non this folder, which also updates its manifest, or run "
        "this inside it:\n\n"
        f"```sh\nxcrun coremlc compile {shlex.quote(f'{name}.mlpackage')} .\n```\n\n"
        f"```swift\n{code}```\n"
    )
