protocol LanguageModel: AnyObject {
    /// If not, each call takes the whole text.
    var keepsState: Bool { get }
    /// A cache has a row for each position. A running state sums up the text, and cannot go back.
    var hasRunningStates: Bool { get }
    /// The scores of the next token. The slice's indices are the tokens' positions.
    func scores(after tokens: ArraySlice<Int>) throws -> [Float]
    func reset()
    func mark()
    func returnToMark()
}

/// The `logits` interface: the whole text, padded to one length.
final class PaddedModel: LanguageModel {
    let keepsState = false
    let hasRunningStates = false
    private let network: Network
    private let length: Int

    init(_ network: Network, length: Int) {
        self.network = network
        self.length = length
    }

    func scores(after tokens: ArraySlice<Int>) throws -> [Float] {
        let padding = [Int](repeating: 0, count: length - tokens.count)
        let inputs = [
            "input_ids": Array(tokens) + padding, "attention_mask": tokens.map { _ in 1 } + padding,
        ]
        return try network.predict(
            inputs, outputs: ["logits"], rows: tokens.count - 1..<tokens.count)[0]
    }

    func reset() {}
    func mark() {}
    func returnToMark() {}
}

/// Feeds a model only what its states lack.
final class Stepper {
    /// A call may return logits for each of its tokens, so this bounds its memory, and also the
    /// wait for a cancellation.
    static let longestPiece = 128

    /// How many tokens it has run.
    private(set) var fed = 0
    private let model: any LanguageModel
    private let facts: ChatFacts
    private var cached: [Int] = []
    private var mark: Int?

    init(_ model: any LanguageModel, facts: ChatFacts) {
        self.model = model
        self.facts = facts
    }

    /// `scores`, for a prompt that will share `lasting` with the next one.
    func start(_ prompt: [Int], lasting: () throws -> [Int]) throws -> [Float] {
        if model.hasRunningStates {
            let length = sharedLength(try lasting(), prompt.dropLast())
            if sharedLength(cached, prompt[...]) < length {
                _ = try scores(after: Array(prompt[..<length]))
                model.mark()
                mark = length
            }
        }
        return try scores(after: prompt)
    }

    func scores(after tokens: [Int]) throws -> [Float] {
        guard model.keepsState else {
            try Task.checkCancellation()
            fed += tokens.count
            return try model.scores(after: tokens[...])
        }
        var leastEnd = 0
        // LongRoPE turns all keys otherwise in a call that ends past this length.
        if let length = facts.ropeSwitchLength {
            if (cached.count > length) != (tokens.count > length) { rewind(to: 0) }
            if tokens.count > length { leastEnd = length + 1 }
        }
        let shared = sharedLength(cached, tokens.dropLast())
        if shared < cached.count { rewind(to: shared) }
        while true {
            try Task.checkCancellation()
            let end = max(cached.count + min(Self.longestPiece, facts.maxQueryLength), leastEnd)
            let piece = tokens[cached.count..<min(end, tokens.count)]
            do {
                let scores = try model.scores(after: piece)
                cached += piece
                fed += piece.count
                if cached.count == tokens.count { return scores }
            } catch {
                rewind(to: cached.count)  // some layers may have been written
                throw error
            }
        }
    }

    private func rewind(to position: Int) {
        if !model.hasRunningStates {
            cached.removeSubrange(position...)
        } else if let mark, mark <= position {
            cached.removeSubrange(mark...)
            model.returnToMark()
        } else {
            cached = []
            mark = nil
            model.reset()
        }
    }

    private func sharedLength(_ first: [Int], _ second: ArraySlice<Int>) -> Int {
        zip(first, second).prefix { $0 == $1 }.count
    }
}
