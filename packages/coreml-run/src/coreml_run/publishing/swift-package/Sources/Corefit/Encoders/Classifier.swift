import CoreML
import Foundation

/// The task `classify`: the classes of a text or a pair, or a reranker's one score.
public actor Classifier {
    public struct Classification: Sendable, Equatable {
        public struct Score: Sendable, Equatable {
            public let label: String
            public let score: Float
        }

        /// The highest first. A regression's are in the model's order.
        public let scores: [Score]
        /// Those that apply: the best one, or any number where the model has several to a text.
        public let labels: [String]
        /// Whether the text was too long to be read whole.
        public let cut: Bool

        public var label: String { scores[0].label }
        public var score: Float { scores[0].score }
    }

    private let model: TextModel

    public init(bundle: URL, computeUnits: MLComputeUnits? = nil) async throws {
        model = try await TextModel.load(bundle, task: "classify", computeUnits: computeUnits)
    }

    public func classify(_ text: String, _ pair: String? = nil, prompt: String? = nil) throws
        -> Classification
    {
        let texts = [text, pair].compactMap { $0 }
        let (logits, cut) = try model.vector(texts, prompt: model.prompt(named: prompt))
        let isMultiLabel = model.facts.problemType == "multi_label_classification"
        let isNumber =
            model.facts.problemType == "regression" || (logits.count == 1 && !isMultiLabel)

        let scores: [Float]
        switch model.facts.activation ?? (isMultiLabel ? "sigmoid" : nil) {
        case "sigmoid": scores = logits.map { 1 / (1 + exp(-$0)) }
        case "tanh": scores = logits.map { tanh($0) }
        case nil: scores = isNumber ? logits : softmax(logits)
        case let other?:
            throw CorefitError.invalid("the bundle has the unknown activation \(other)")
        }

        let names = try model.labels(count: logits.count)
        var order = Array(logits.indices)
        var chosen: [Int] = []
        if !isNumber {
            order.sort { (logits[$0], $1) > (logits[$1], $0) }
            chosen = isMultiLabel ? order.filter { logits[$0] > 0 } : [order[0]]
        }
        return Classification(
            scores: order.map { .init(label: names[$0], score: scores[$0]) },
            labels: chosen.map { names[$0] }, cut: cut)
    }
}

extension TextModel {
    func labels(count: Int) throws -> [String] {
        guard let labels = facts.labels, labels.count == count else {
            throw CorefitError.invalid("metadata.json must have \(count) labels, as the model has")
        }
        return labels
    }
}
