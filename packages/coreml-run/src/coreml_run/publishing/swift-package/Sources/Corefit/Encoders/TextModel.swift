import CoreML
import Foundation

/// What the encoders' types share: texts as rows, and the model's outputs for them.
final class TextModel {
    struct Facts: Decodable {
        struct Frames<Part: Decodable>: Decodable {
            let single: [Part]
            let pair: [Part]
        }

        let sequenceLengths: [Int]
        let inputNames: [String]
        let outputNames: [String]
        let padTokenId: Int
        let truncationSide: String
        /// The ids before, between and after the texts.
        let specialTokens: Frames<[Int]>
        /// In the row's order: one for each special token, and one for each text.
        let tokenTypes: Frames<Int>
        let lowerCase: Bool
        let prompt: String
        let prompts: [String: String]
        let labels: [String]?
        let tags: [Tag?]?
        let problemType: String?
        let activation: String?
        let similarity: String?
    }

    // No row reaches this far, so the rest of a text is not tokenized.
    private static let mostScalars = 1 << 19

    let facts: Facts
    let tokenizer: TextTokenizer
    private let network: Network

    static func load(_ bundle: URL, task: String, computeUnits: MLComputeUnits?) async throws
        -> sending TextModel
    {
        let folder = try BundleFolder(bundle)
        try folder.require(task: task)
        let tokenizer = try await TextTokenizer(folder: folder.tokenizer)
        return try TextModel(folder, tokenizer: tokenizer, computeUnits: computeUnits)
    }

    private init(_ folder: BundleFolder, tokenizer: TextTokenizer, computeUnits: MLComputeUnits?)
        throws
    {
        facts = try folder.facts()
        self.tokenizer = tokenizer
        network = try Network(folder, computeUnits: computeUnits)
    }

    /// The text of a saved prompt, or of the default one.
    func prompt(named name: String?) throws -> String {
        guard let name else { return facts.prompt }
        guard let text = facts.prompts[name] ?? (name == "none" ? "" : nil) else {
            throw CorefitError.invalid(
                "the bundle has no prompt \(name); it has \(facts.prompts.keys.sorted())")
        }
        return text
    }

    /// How many tokens of text a row holds.
    func room(texts: Int) -> Int {
        let specials = texts == 1 ? facts.specialTokens.single : facts.specialTokens.pair
        return (facts.sequenceLengths.max() ?? 0) - specials.joined().count
    }

    /// Each with its place in `text`. Those of the prompt end at 0 or before.
    func tokens(_ text: String, prompt: String) -> [Token] {
        let ids = encode(prompt + text)
        let shift = prompt.unicodeScalars.count
        let tokens = tokenizer.tokens(ids, in: Array((prompt + text).unicodeScalars))
        return tokens[bare(ids)].map {
            Token(id: $0.id, start: $0.start - shift, end: $0.end - shift)
        }
    }

    /// The one output for a text or a pair. What does not fit is cut, from the longer text first.
    func vector(_ texts: [String], prompt: String) throws -> (values: [Float], cut: Bool) {
        let keepsEnd = facts.truncationSide == "left"
        var cut = false
        func kept<Items: Collection>(_ count: Int, of items: Items) -> Items.SubSequence {
            cut = cut || items.count > count
            return keepsEnd ? items.suffix(count) : items.prefix(count)
        }

        let whole = texts.enumerated().map { index, text in
            let ids = encode(
                (index == 0 ? prompt : "") + String(kept(Self.mostScalars, of: text.unicodeScalars))
            )
            return ids[bare(ids)]
        }
        let room = room(texts: texts.count)
        let shorter = min(whole.map(\.count).min() ?? 0, room / texts.count)
        var sizes = [shorter]
        if whole.count == 2 {
            sizes =
                whole[0].count > whole[1].count
                ? [room - shorter, shorter] : [shorter, room - shorter]
        }
        let parts = zip(sizes, whole).map { Array(kept($0, of: $1)) }
        return (try run(parts) { _ in 0..<1 }[0], cut)
    }

    /// `rows` of each output, chosen from where the last part lies among the special tokens.
    func run(_ parts: [[Int]], rows: (Range<Int>) -> Range<Int>) throws -> [[Float]] {
        let specials = parts.count == 1 ? facts.specialTokens.single : facts.specialTokens.pair
        let kinds = parts.count == 1 ? facts.tokenTypes.single : facts.tokenTypes.pair
        var runs = specials[0].map { [$0] }
        for (part, after) in zip(parts, specials.dropFirst()) {
            runs += [part] + after.map { [$0] }
        }
        let ids = Array(runs.joined())
        let types = zip(runs, kinds).flatMap { [Int](repeating: $1, count: $0.count) }
        guard !ids.isEmpty, let length = facts.sequenceLengths.filter({ $0 >= ids.count }).min()
        else {
            throw CorefitError.invalid("the model cannot take a row of \(ids.count) tokens")
        }
        func padded(_ values: [Int], with filler: Int) -> [Int] {
            values + [Int](repeating: filler, count: length - values.count)
        }
        let inputs = [
            "input_ids": padded(ids, with: facts.padTokenId),
            "attention_mask": padded(ids.map { _ in 1 }, with: 0),
            "token_type_ids": padded(types, with: 0),
        ]
        let end = ids.count - specials[parts.count].count
        let values = try network.predict(
            inputs.filter { facts.inputNames.contains($0.key) }, outputs: facts.outputNames,
            rows: rows(end - parts[parts.count - 1].count..<end))
        // A padded position's own output may be anything.
        guard
            values.allSatisfy({
                $0.prefix($0.count == length ? ids.count : .max).allSatisfy(\.isFinite)
            })
        else {
            throw CorefitError.invalid(
                "the model gave NaN or infinity; `coreml-run compare` finds the op")
        }
        return values
    }

    private func encode(_ text: String) -> [Int] {
        func lowercased(_ text: String, keeping specials: ArraySlice<String>) -> String {
            guard let kept = specials.first else { return text.lowercased() }
            let parts = text.components(separatedBy: kept)
            return parts.map { lowercased($0, keeping: specials.dropFirst()) }.joined(
                separator: kept)
        }

        guard facts.lowerCase else { return tokenizer.encode(text) }
        let specials = tokenizer.specialIDs.map(tokenizer.piece).filter { text.contains($0) }
        return tokenizer.encode(lowercased(text, keeping: specials[...]))
    }

    /// Without the special tokens that a text may already spell out at its ends.
    private func bare(_ ids: [Int]) -> Range<Int> {
        let (opening, closing) = (facts.specialTokens.single[0], facts.specialTokens.single[1])
        var rest = ids[...]
        if rest.starts(with: opening) { rest.removeFirst(opening.count) }
        if rest.suffix(closing.count) == closing[...] { rest.removeLast(closing.count) }
        return rest.indices
    }
}

/// Windows of `size` that overlap by half, and together hold `count` tokens.
func windows(of size: Int, over count: Int) -> [Range<Int>] {
    guard count > 0 else { return [] }
    let step = max(size / 2, 1)
    return stride(from: 0, to: max(count - size, 0) + step, by: step).map {
        $0..<min($0 + size, count)
    }
}

func softmax(_ logits: [Float]) -> [Float] {
    let top = logits.max() ?? 0
    let weights = logits.map { exp(Double($0 - top)) }
    let sum = weights.reduce(0, +)
    return weights.map { Float($0 / sum) }
}
