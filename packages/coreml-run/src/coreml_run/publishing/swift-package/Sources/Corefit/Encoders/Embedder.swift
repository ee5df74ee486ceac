import CoreML
import Foundation

/// The task `embed`: a vector for each text.
public actor Embedder {
    public struct Embedding: Sendable, Equatable {
        public let vector: [Float]
        /// Whether the text was too long to be read whole.
        public let cut: Bool
    }

    private let model: TextModel
    private let measure: String

    public init(bundle: URL, computeUnits: MLComputeUnits? = nil) async throws {
        let model = try await TextModel.load(bundle, task: "embed", computeUnits: computeUnits)
        measure = model.facts.similarity ?? "cosine"
        self.model = model
        guard ["cosine", "dot", "euclidean", "manhattan"].contains(measure) else {
            throw CorefitError.invalid("the bundle has the unknown similarity \(measure)")
        }
    }

    /// `prompt` names one of the bundle's prompts, or is "none" to go without the default one.
    public func embed(_ text: String, prompt: String? = nil) throws -> Embedding {
        let (vector, cut) = try model.vector([text], prompt: model.prompt(named: prompt))
        return Embedding(vector: vector, cut: cut)
    }

    /// By the measure that the model was trained for. Higher is closer.
    public nonisolated func similarity(_ first: [Float], _ second: [Float]) -> Float {
        func sum(_ term: (Float, Float) -> Float) -> Float {
            zip(first, second).reduce(0) { $0 + term($1.0, $1.1) }
        }

        switch measure {
        case "dot": return sum(*)
        case "euclidean": return -sum { ($0 - $1) * ($0 - $1) }.squareRoot()
        case "manhattan": return -sum { abs($0 - $1) }
        default:
            let lengths = sum { a, _ in a * a }.squareRoot() * sum { _, b in b * b }.squareRoot()
            return lengths > 0 ? sum(*) / lengths : 0
        }
    }
}
