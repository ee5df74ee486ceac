import Foundation

/// Chooses the tokens of one reply as transformers would, by the model's settings and the caller's.
struct Sampler {
    typealias Candidate = (token: Int, weight: Double)

    static let applied: Set = [
        "do_sample", "temperature", "top_k", "top_p", "min_p", "repetition_penalty",
        "no_repeat_ngram_size", "bad_words_ids", "suppress_tokens", "begin_suppress_tokens",
        "min_length", "min_new_tokens", "max_length", "max_new_tokens", "stop_strings",
    ]

    private let settings: JSONValue
    private let stops: [Int]
    private let promptLength: Int
    private let temperature: Double
    private let topK: Int
    private let topP: Double
    private var random: SeededGenerator

    init(_ settings: JSONValue, options: Chat.Options, stops: [Int], promptLength: Int) throws {
        if let other = settings.members?.first(where: { !Self.applied.contains($0.key) }) {
            throw CorefitError.invalid(
                "the model is meant to be decoded with \(other.key), which this package cannot do; "
                    + "to go without it, remove it from `generation` in metadata.json")
        }
        self.settings = settings
        self.stops = stops
        self.promptLength = promptLength
        let own = settings["do_sample"] == true ? settings["temperature"].double ?? 1 : 0
        temperature = options.temperature ?? own
        topK = options.topK ?? settings["top_k"].int ?? 0
        topP = options.topP ?? settings["top_p"].double ?? 1
        random = SeededGenerator(state: options.seed ?? .random(in: 0 ... .max))
        guard (0 ..< .infinity).contains(temperature), topK >= 0, (0...1).contains(topP) else {
            throw CorefitError.invalid(
                "temperature and topK must be 0 or more, and topP from 0 to 1")
        }
        if temperature == 0, options.temperature == nil, options.topK != nil || options.topP != nil
        {
            throw CorefitError.invalid(
                "this model does not sample; topK and topP need a temperature")
        }
    }

    mutating func pick(from logits: [Float], after tokens: [Int]) throws -> Int {
        let candidates = try candidates(from: logits, after: tokens)
        var rest =
            Double.random(in: 0..<1, using: &random) * candidates.reduce(0) { $0 + $1.weight }
        for candidate in candidates {
            rest -= candidate.weight
            if rest < 0 { return candidate.token }
        }
        return candidates[0].token
    }

    /// The tokens that may come next, the likeliest first, with a weight of 1.
    func candidates(from logits: [Float], after tokens: [Int]) throws -> [Candidate] {
        guard !logits.contains(where: { $0.isNaN || $0 == .infinity }) else {
            throw CorefitError.invalid(
                "the model gave NaN or infinity; export it with --calib rows like this")
        }
        let scores = adjusted(logits, after: tokens)
        let ranked = highest(temperature == 0 ? 1 : topK, of: scores)
        guard let best = ranked.first else {
            throw CorefitError.invalid("the bundle's decoding settings leave no token to choose")
        }
        if temperature == 0 { return [(best, 1)] }
        let weights = ranked.map { exp((Double(scores[$0]) - Double(scores[best])) / temperature) }
        let least = settings["min_p"].double ?? 0
        var missing = topP * weights.reduce(0, +)
        var kept: [Candidate] = []
        for (token, weight) in zip(ranked, weights) where weight >= least {
            kept.append((token, weight))
            missing -= weight
            if missing <= 0 { break }
        }
        return kept
    }

    private func adjusted(_ logits: [Float], after tokens: [Int]) -> [Float] {
        var scores = logits
        if let penalty = settings["repetition_penalty"].double.map({ Float($0) }) {
            for token in Set(tokens) where token < scores.count {
                scores[token] =
                    scores[token] < 0 ? scores[token] * penalty : scores[token] / penalty
            }
        }
        for token in banned(after: tokens) where scores.indices.contains(token) {
            scores[token] = -.infinity
        }
        return scores
    }

    private func banned(after tokens: [Int]) -> [Int] {
        func ids(_ list: JSONValue) -> [Int] { list.array?.compactMap(\.int) ?? [] }

        var banned = ids(settings["suppress_tokens"])
        if tokens.count == promptLength { banned += ids(settings["begin_suppress_tokens"]) }
        let least =
            settings["min_new_tokens"].int.map { promptLength + $0 } ?? settings["min_length"].int
        if tokens.count < least ?? 0 { banned += stops }

        var phrases = (settings["bad_words_ids"].array ?? []).map { ids($0)[...] }
        phrases.removeAll { $0.count == 1 && stops.contains($0[0]) }
        if let size = settings["no_repeat_ngram_size"].int, size > 0, size <= tokens.count {
            phrases += (0...tokens.count - size).map { tokens[$0..<$0 + size] }
        }
        let begun = phrases.filter { !$0.isEmpty && $0.dropLast() == tokens.suffix($0.count - 1) }
        return banned + begun.compactMap(\.last)
    }

    /// The `count` best tokens and their ties, or all for 0, without sorting a whole vocabulary.
    private func highest(_ count: Int, of scores: [Float]) -> [Int] {
        var kept: [Int] = []
        var floor = -Float.greatestFiniteMagnitude
        var room = 256
        func narrow() {
            kept.sort { (scores[$0], $1) > (scores[$1], $0) }
            if count > 0, kept.count > count { floor = scores[kept[count - 1]] }
            kept.removeAll { scores[$0] < floor }
            room = 2 * kept.count + 256
        }
        for token in scores.indices where scores[token] >= floor {
            kept.append(token)
            if count > 0, kept.count == room { narrow() }
        }
        narrow()
        return kept
    }
}

/// SplitMix64, since the system's generator takes no seed.
private struct SeededGenerator: RandomNumberGenerator {
    var state: UInt64

    mutating func next() -> UInt64 {
        state &+= 0x9E37_79B9_7F4A_7C15
        var mixed = (state ^ (state >> 30)) &* 0xBF58_476D_1CE4_E5B9
        mixed = (mixed ^ (mixed >> 27)) &* 0x94D0_49BB_1331_11EB
        return mixed ^ (mixed >> 31)
    }
}
