import CoreML
import Foundation

/// What a label says of a word's place in an entity. A label outside all entities has none.
struct Tag: Decodable {
    /// The type of an entity whose labels name none.
    static let untyped = "ENTITY"

    let type: String
    let opens: Bool
    let closes: Bool
}

/// The task `classify-tokens`: the entities in a text of any length.
public actor Tagger {
    public struct Labelled: Sendable, Equatable {
        public let span: TextSpan
        public let label: String
        public let score: Float
    }

    public struct Tagging: Sendable, Equatable {
        public let entities: [Labelled]
        public let tokens: [Labelled]
    }

    private struct Word {
        let start: Int
        var end: Int
        let label: Int
        let score: Float
    }

    private let model: TextModel

    public init(bundle: URL, computeUnits: MLComputeUnits? = nil) async throws {
        model = try await TextModel.load(
            bundle, task: "classify-tokens", computeUnits: computeUnits)
    }

    public func tag(_ text: String, prompt: String? = nil) throws -> Tagging {
        let tokens = model.tokens(text, prompt: try model.prompt(named: prompt))
        let logits = try logits(of: tokens)
        guard let width = logits.first?.count else { return Tagging(entities: [], tokens: []) }
        let names = try model.labels(count: width)
        let placed = PlacedText(text)
        let labelled = zip(tokens, logits.map(softmax)).map { token, chances in
            let best = chances.indices.max { chances[$0] < chances[$1] } ?? 0
            let offsets = placed.span(token.start, token.end).offsets
            return Word(
                start: offsets.lowerBound, end: offsets.upperBound, label: best,
                score: chances[best])
        }
        let words = words(
            of: labelled, pieces: tokens.map { model.tokenizer.piece($0.id) }, in: placed)
        return Tagging(
            entities: entities(of: words, in: placed),
            tokens: labelled.filter { $0.start < $0.end }.map {
                Labelled(
                    span: placed.span($0.start, $0.end), label: names[$0.label], score: $0.score)
            })
    }

    /// A token is labelled in the window where it has the most text on both sides.
    private func logits(of tokens: [Token]) throws -> [[Float]] {
        let room = model.room(texts: 1)
        let prompt = tokens.prefix(room / 2).prefix { $0.start < 0 && $0.end <= 0 }.map(\.id)
        let body = tokens.dropFirst(prompt.count).map(\.id)
        let size = max(room - prompt.count, 1)
        let windows = windows(of: size, over: body.count)
        var logits: [[Float]] = []
        for (index, window) in windows.enumerated() {
            try Task.checkCancellation()
            let rows = try model.run([prompt + body[window]]) { $0 }
            if index == 0 { logits += rows[..<prompt.count] }
            let start = window.lowerBound
            let seam =
                index + 1 < windows.count
                ? (windows[index + 1].lowerBound + start + size) / 2 : body.count
            logits += rows[logits.count - start..<prompt.count + seam - start]
        }
        return logits
    }

    /// A word has its first token's label, which is the one that taggers are trained on. Where no
    /// piece has a word's first letters with their space, the bare space is that first token.
    private func words(of tokens: [Word], pieces: [String], in text: PlacedText) -> [Word] {
        let spaces: [Unicode.Scalar?] = ["▁", "Ġ", " "]
        let spaced = pieces.map { spaces.contains($0.unicodeScalars.first) }
        var words: [Word] = []
        for (index, token) in tokens.enumerated() where token.start < token.end {
            if let end = words.last?.end,
                token.start < end || (token.start == end && text.isInWord(end))
            {
                words[words.count - 1].end = token.end
                continue
            }
            let followsSpace =
                index > 0 && spaced[index - 1] && pieces[index - 1].unicodeScalars.count == 1
            let first = followsSpace && !spaced[index] ? tokens[index - 1] : token
            words.append(
                Word(start: token.start, end: token.end, label: first.label, score: first.score))
        }
        return words
    }

    /// Runs of words, as their tags mark them. An inner tag that names no type continues any.
    private func entities(of words: [Word], in text: PlacedText) -> [Labelled] {
        let tags = model.facts.tags ?? []
        var runs: [(type: String, words: [Word])] = []
        var open: String?
        for word in words {
            guard word.label < tags.count, let tag = tags[word.label] else {
                open = nil
                continue
            }
            if open == nil || tag.opens || (tag.type != open && tag.type != Tag.untyped) {
                runs.append((tag.type, []))
            }
            runs[runs.count - 1].words.append(word)
            open = tag.closes ? nil : runs[runs.count - 1].type
        }
        return runs.map { type, words in
            let score = words.map(\.score).reduce(0, +) / Float(words.count)
            return Labelled(
                span: text.span(words[0].start, words[words.count - 1].end), label: type,
                score: score)
        }
    }
}
