import Foundation

public enum CorefitError: LocalizedError, Equatable {
    /// The message does not fit, even without the earlier turns. The conversation is as it was.
    case contextFull(context: Int)
    /// The bundle cannot do what was asked, or is damaged. The text says which.
    case invalid(String)

    public var errorDescription: String? {
        switch self {
        case .contextFull(let context):
            "the context is full: the text is longer than the bundle's \(context) tokens"
        case .invalid(let reason):
            reason
        }
    }
}

/// A bundle's folder, and what its `metadata.json` says.
struct BundleFolder {
    let url: URL
    let metadata: JSONValue

    init(_ url: URL) throws {
        self.url = url
        metadata = try JSONValue(contentsOf: url.appendingPathComponent("metadata.json"))
    }

    var tokenizer: URL { url.appendingPathComponent(metadata["tokenizer_dir"].string ?? "") }

    /// `task` is an encoder's, or "chat".
    func require(task: String) throws {
        let found = metadata["task"].string ?? "chat"
        guard found == task else {
            throw CorefitError.invalid("the task of \(url.path) is \(found), not \(task)")
        }
        if metadata["interface"] == "anemll" {
            throw CorefitError.invalid(
                "\(url.path) is an anemll bundle; use ANEMLL's Swift library")
        }
        if let step = metadata["swift_lacks"].string {
            throw CorefitError.invalid(
                "swift-transformers cannot load this tokenizer: it lacks \(step)")
        }
    }

    func facts<Facts: Decodable>() throws -> Facts {
        let decoder = JSONDecoder()
        decoder.keyDecodingStrategy = .convertFromSnakeCase
        do {
            return try metadata.decode(Facts.self, with: decoder)
        } catch {
            throw CorefitError.invalid(
                "this package cannot read \(url.path)/metadata.json; if the bundle came without "
                    + "a swift folder, make it again from its model (\(error))")
        }
    }

    func compiledModel() throws -> URL {
        let model = url.appendingPathComponent("\(metadata["bundle_name"].string ?? "").mlmodelc")
        guard FileManager.default.fileExists(atPath: model.path) else {
            throw CorefitError.invalid(
                "\(model.path) is missing; the bundle's README says how to compile it")
        }
        return model
    }
}
