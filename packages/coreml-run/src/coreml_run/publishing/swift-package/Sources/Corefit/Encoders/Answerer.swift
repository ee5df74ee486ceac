import CoreML
import Foundation

/// The task `answer`: the part of a context, of any length, that answers a question.
public actor Answerer {
    public struct Answer: Sendable, Equatable {
        public let span: TextSpan
        public let score: Float
        /// The chance that the context has no answer, for a model that was trained to tell.
        public let noAnswerScore: Float
        /// Whether the question was too long to be read whole.
        public let cut: Bool
    }

    private static let mostTokens = 30
    private let model: TextModel

    public init(bundle: URL, computeUnits: MLComputeUnits? = nil) async throws {
        model = try await TextModel.load(bundle, task: "answer", computeUnits: computeUnits)
    }

    public func answer(_ question: String, in context: String, prompt: String? = nil) throws
        -> Answer
    {
        let asked = model.tokens(question, prompt: try model.prompt(named: prompt)).map(\.id)
        let tokens = model.tokens(context, prompt: "")
        let room = model.room(texts: 2)
        let kept = Array(asked.prefix(max(room / 2, room - tokens.count)))
        var best = (logit: -Float.infinity, start: 0, end: 0, score: Float(0))
        var none: Float = 1
        for window in windows(of: max(room - kept.count, 1), over: tokens.count) {
            try Task.checkCancellation()
            var places: [Int] = []
            let outputs = try model.run([kept, tokens[window].map(\.id)]) { text in
                places = [0] + text  // as in transformers, the row's first token stands for no answer
                return 0..<1
            }
            let (starts, ends) = (places.map { outputs[0][$0] }, places.map { outputs[1][$0] })
            let (startChances, endChances) = (softmax(starts), softmax(ends))
            none = min(none, startChances[0] * endChances[0])
            let shift = window.lowerBound - 1
            for first in 1..<places.count {
                for last in first..<min(first + Self.mostTokens, places.count) {
                    let logit = starts[first] + ends[last]
                    guard logit > best.logit else { continue }
                    let score = startChances[first] * endChances[last]
                    best = (logit, tokens[shift + first].start, tokens[shift + last].end, score)
                }
            }
        }
        let span = PlacedText(context).wholeWords(best.start, best.end)
        return Answer(
            span: span, score: best.score, noAnswerScore: none, cut: kept.count < asked.count)
    }
}
