"""The Swift in a bundle's README: a class that holds a chat with this very package.

Each call of swift-transformers follows its source at the version that the card names.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from string import Template
from typing import Any

from ckpt_run.tokenizer.bundling import unlisted_tokens
from ckpt_run.tokenizer.chat import ChatTemplate, load_template
from ckpt_run.tokenizer.loading import ModelTokenizer
from coreml_export_llm.options import DEFAULT_CHAT_TOKENS
from coreml_run.publishing.swift import TOKENIZER_CLASSES, literal

APPLIED = ("do_sample", "temperature", "top_k", "top_p", "repetition_penalty", "max_new_tokens")
_NAMED = tuple(f"{role}_token" for role in ("bos", "eos", "unk", "sep", "pad", "cls", "mask"))

# A line that is one placeholder stands for a block of lines, which may be empty.
_CHAT = """\
import CoreML
import Foundation
$imports
import Hub
import Tokenizers

final class Chat {
    struct ContextFull: Error {}

    private let context = $context
    private let stops: Set<Int> = [$stops]
    private let tokenizer: any Tokenizer
$fields
$history

    /// `bundle` is the URL of this folder.
    init(bundle: URL$system) async throws {
        let files = LanguageModelConfigurationFromHub(
            modelFolder: bundle.appendingPathComponent("tokenizer"))
        var settings = try await files.tokenizerConfig?.dictionary() ?? [:]
        settings["clean_up_tokenization_spaces"] = false
$tokenizer
        let url = bundle.appendingPathComponent($compiled)
$load
$opening
    }

    /// One turn. `show` gets the answer so far, each time that it grows.
    func reply(
        to text: String, maxNewTokens: Int = $new_tokens, show: (String) -> Void = { _ in }
    ) async throws -> String {
$prompt
        guard prompt.count <= context else { throw ContextFull() }
        var tokens = prompt
        var answer = ""
        while tokens.count - prompt.count < maxNewTokens && tokens.count <= context {
            let scores = $call predict(after: tokens)
            let next = pick(from: scores, after: tokens)
            if stops.contains(next) { break }
            tokens.append(next)
            let new = Array(tokens[prompt.count...])
            answer = tokenizer.decode(tokens: new, skipSpecialTokens: true)
$closing
            if !answer.hasSuffix("\\u{FFFD}") { show(answer) }  // else a character is not yet whole
        }
$remember
        return answer
    }

$predict

    private func pick(from logits: [Float], after tokens: [Int]) -> Int {
$pick
    }
}
"""

_TEMPLATED = {
    "history": "    private var messages: [Message] = []",
    "system": ", system: String? = nil",
    "opening": '        if let system { messages = [["role": "system", "content": $as_system]] }',
    "prompt": """\
        let question: Message = ["role": "user", "content": $as_text]
        let prompt = try tokenizer.applyChatTemplate(messages: messages + [question])""",
    "remember": """\
        messages.append(question)
        messages.append(["role": "assistant", "content": $as_answer])""",
}
_RAW = {
    "history": "    private var history: [Int] = [$start]  // no chat template: one running text",
    "system": "",
    "opening": "",
    "prompt": """\
        let prompt = history + tokenizer.encode(text: text, addSpecialTokens: false)
        guard !prompt.isEmpty else { return "" }""",
    "remember": "        history = tokens",
}
_CLOSING = """\
            if let end = answer.range(of: $marker) {  // the template's end of turn
                answer = String(answer[..<end.lowerBound])
                show(answer)
                break
            }"""

_LOAD = """\
        let configuration = MLModelConfiguration()
        configuration.computeUnits = .cpuAndGPU
        model = try MLModel(contentsOf: url, configuration: configuration)"""
_CACHED = "    private var cached: [Int] = []  // the tokens in the state"
_INTERFACES = {
    "stateful": {
        "imports": "",
        "fields": "    private let model: MLModel\n    private var state: MLState\n" + _CACHED,
        "load": _LOAD + "\n        state = model.makeState()",
        "call": "try",
        "predict": """\
    /// Feeds what the cache lacks: a prefill for a new turn, and then one token a call.
    private func predict(after tokens: [Int]) throws -> [Float] {
        var start = 0
        while start < min(cached.count, tokens.count - 1) && cached[start] == tokens[start] {
            start += 1
        }
$restart
        cached = []  // until the calls have succeeded
        while true {
            let end = min(start + $max_query, tokens.count)
            let count = end - start
            var mask = [Float16](repeating: 0, count: count * end)
            for row in 0..<count {
                for column in (start + row + 1)..<end { mask[row * end + column] = -.infinity }
            }
            let ids = tokens[start..<end].map { id in Int32(id) }
            let inputs = try MLDictionaryFeatureProvider(dictionary: [
                "inputIds": MLMultiArray(MLShapedArray(scalars: ids, shape: [1, count])),
                "causalMask": MLMultiArray(MLShapedArray(scalars: mask, shape: [1, 1, count, end])),
            ])
            let outputs = try model.prediction(from: inputs, using: state)
            if end == tokens.count {
                cached = tokens
                let array = outputs.featureValue(for: "logits")!.multiArrayValue!
                let logits = MLShapedArray<Float16>(array)
                return logits[0][logits.shape[1] - 1].scalars.map { score in Float(score) }
            }
            start = end
        }
    }""",
    },
    "logits": {
        "imports": "",
        "fields": "    private let model: MLModel",
        "load": _LOAD,
        "call": "try",
        "predict": """\
    /// This package has no cache, so each call takes the whole text.
    private func predict(after tokens: [Int]) throws -> [Float] {
        let padding = [Int32](repeating: 0, count: context - tokens.count)
        let ids = tokens.map { id in Int32(id) } + padding
        let mask = [Int32](repeating: 1, count: tokens.count) + padding
        let inputs = try MLDictionaryFeatureProvider(dictionary: [
            "input_ids": MLMultiArray(MLShapedArray(scalars: ids, shape: [1, context])),
            "attention_mask": MLMultiArray(MLShapedArray(scalars: mask, shape: [1, context])),
        ])
        let outputs = try model.prediction(from: inputs)
        let logits = outputs.featureValue(for: "logits")!.multiArrayValue!
        let row = NSNumber(value: tokens.count - 1)
        return (0..<$choices).map { id in logits[[0, row, NSNumber(value: id)]].floatValue }
    }""",
    },
    # The library's own `generate` applies no template, and stops at one token only.
    "swift-transformers": {
        "imports": "import Generation\nimport Models",
        "fields": "    private let model: LanguageModel\n" + _CACHED,
        "load": "        model = try LanguageModel.loadCompiled(url: url, tokenizer: tokenizer)",
        "call": "await",
        "predict": """\
    /// After a reset the library prefills the whole text, and from then on feeds its last token.
    private func predict(after tokens: [Int]) async -> [Float] {
        if cached.isEmpty || cached != Array(tokens.dropLast()) { await model.resetState() }
        cached = tokens
        let ids = MLTensor(shape: [1, tokens.count], scalars: tokens.map { id in Int32(id) })
        let config = GenerationConfig(maxNewTokens: 1)
        let logits = await model.predictNextTokenScores(ids, config: config)
        return await logits.cast(to: Float.self).shapedArray(of: Float.self).scalars
    }""",
    },
}
_RUNNING_STATES = """\
        if start == 0 || start < cached.count {  // a running state cannot go back
            state = model.makeState()
            start = 0
        }"""
_LONG_ROPE = """\
        // LongRoPE turns all keys otherwise once the text is past this length.
        if (cached.count > $switch) != (tokens.count > $switch) { start = 0 }"""

_PENALTY = """\
        for id in Set(tokens) where id < scores.count {
            let score = scores[id]
            scores[id] = score < 0 ? score * $penalty : score / $penalty
        }"""
_GREEDY = "        return scores.indices.max { a, b in scores[a] < scores[b] }!"
_SAMPLE = """\
        let ranked = Array(scores.indices.sorted { a, b in scores[a] > scores[b] }.prefix($top_k))
        let best = scores[ranked[0]]
        let weights = ranked.map { id -> Float in exp((scores[id] - best) / $temperature) }
        let enough: Float = $top_p * weights.reduce(0, +)
        var sums = [weights[0]]
        while sums.count < weights.count && sums[sums.count - 1] < enough {
            sums.append(sums[sums.count - 1] + weights[sums.count])
        }
        let drawn = Float.random(in: 0..<sums[sums.count - 1])
        return ranked[sums.firstIndex { sum in sum > drawn }!]"""


def chat_class(metadata: Mapping[str, Any], tokenizer: ModelTokenizer) -> str:
    template, settings = load_template(tokenizer), metadata.get("generation", {})
    switch = metadata["rope_switch_length"]
    running = not all(name.endswith("Cache") for name in metadata["state_names"])
    marker = template.closing if template and tokenizer.end_of_turn is None else ""
    restarts = []
    if switch:
        restarts.append(_LONG_ROPE)
    if running:
        restarts.append(_RUNNING_STATES)
    blocks = {
        **_INTERFACES[metadata["interface"]],
        **(_TEMPLATED if template else _RAW),
        "closing": _CLOSING if marker else "",
        "restart": "\n".join(restarts),
        "pick": "\n".join(_pick(settings)),
    }
    code = _CHAT
    for name, block in blocks.items():
        code = code.replace(f"${name}" if block else f"${name}\n", block).replace(f"${name}", "")
    choices = min(metadata["vocab_size"], metadata["logits_width"])
    # In one pass and last, so that no text from a model's files is taken for a placeholder.
    return Template(code).substitute(
        {f"as_{name}": _content(name, template) for name in ("system", "text", "answer")},
        context=metadata["sequence_length"],
        max_query=metadata["max_query_length"],
        stops=", ".join(map(str, metadata["eos_token_ids"])),
        start=", ".join(map(str, tokenizer.single.specials[0])),
        compiled=literal(f"{metadata['bundle_name']}.mlmodelc"),
        tokenizer="\n".join(f"        {line}" for line in _tokenizer_lines(tokenizer)),
        marker=literal(marker),
        switch=switch,
        choices=choices,
        new_tokens=settings.get("max_new_tokens", DEFAULT_CHAT_TOKENS),
        penalty=float(settings.get("repetition_penalty", 1)),
        temperature=float(settings.get("temperature", 1)),
        top_k=settings.get("top_k") or choices,
        top_p=float(settings.get("top_p", 1)),
    )


def _content(variable: str, template: ChatTemplate | None) -> str:
    parts = template and template.needs_parts
    return f'[["type": "text", "text": {variable}]]' if parts else variable


def _pick(settings: Mapping[str, Any]) -> Iterator[str]:
    penalized = "repetition_penalty" in settings
    yield f"        {'var' if penalized else 'let'} scores = Array(logits.prefix($choices))"
    if penalized:
        yield _PENALTY
    yield _SAMPLE if settings.get("do_sample") and settings.get("temperature", 1) else _GREEDY


def _tokenizer_lines(tokenizer: ModelTokenizer) -> Iterator[str]:
    """The library reads two files, so what transformers takes from the others is spelled out."""
    algorithm = TOKENIZER_CLASSES.get(type(tokenizer.backend.model).__name__, "PreTrainedTokenizer")
    yield f'settings["tokenizer_class"] = "{algorithm}"'
    for name, text in tokenizer.named_tokens.items():
        if name in _NAMED:
            yield f'settings["{name}"] = {literal(text)}'
    if not (unlisted := unlisted_tokens(tokenizer)):
        yield "let data = try await files.tokenizerData"
    else:
        yield "var parts = try await files.tokenizerData.dictionary(or: [:])"
        yield 'var added = parts["added_tokens"]?.array() ?? []'
        for index, token in unlisted.items():
            fields = {k: str(getattr(token, k)).lower() for k in ("special", "lstrip", "rstrip")}
            fields = {"id": str(index), "content": literal(token.content), **fields}
            entries = ", ".join(f'"{key}": {value}' for key, value in fields.items())
            yield f"added.append([{entries}])"
        yield 'parts["added_tokens"] = Config(added)'
        yield "let data = Config(parts)"
    yield "let config = Config(settings)"
    yield "tokenizer = try AutoTokenizer.from(tokenizerConfig: config, tokenizerData: data)"
