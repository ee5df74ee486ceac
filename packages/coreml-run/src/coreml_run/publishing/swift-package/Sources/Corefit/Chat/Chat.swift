import CoreML
import Foundation

/// A conversation with a language model's bundle. Without a chat template, it is one running text.
///
/// Cancel a reply's task, or leave its stream, to stop it. The part so far stays in the history.
public actor Chat {
    public typealias Replies = AsyncThrowingStream<Reply, any Error>

    private let conversation: Conversation

    /// Each of `tools` has a `name`, a `description`, and `parameters` as a JSON schema.
    /// Unless given, the compute units are those that suit the bundle.
    public init(
        bundle: URL, system: String? = nil, tools: [JSONValue] = [],
        computeUnits: MLComputeUnits? = nil
    ) async throws {
        let folder = try BundleFolder(bundle)
        try folder.require(task: "chat")
        let facts: ChatFacts = try folder.facts()
        guard tools.isEmpty || facts.chat?.takesTools == true else {
            throw CorefitError.invalid("this model takes no tools")
        }
        let tools = try tools.map(Self.forTemplate)
        let tokenizer = try await TextTokenizer(folder: folder.tokenizer)
        let template = try facts.chat.map { _ in
            try ChatTemplate(folder: folder.tokenizer, tools: tools)
        }
        conversation = try Conversation(
            facts: facts, settings: folder.metadata["generation"], tokenizer: tokenizer,
            template: template?.render,
            model: Self.load(folder, facts: facts, computeUnits: computeUnits),
            system: system, tools: tools)
    }

    /// The history, without the turns that were dropped.
    public var messages: [Message] { conversation.messages }

    /// Starts again, with the system message alone.
    public func reset() { conversation.reset() }

    public func reply(to text: String, options: Options = .init()) throws -> Reply {
        try reply(to: .text(text), options: options) { _ in }
    }

    /// `results` has a text for each of the last reply's `toolCalls`, in their order.
    public func reply(toResults results: [String], options: Options = .init()) throws -> Reply {
        try reply(to: .results(results), options: options) { _ in }
    }

    /// The reply so far, each time that it grows. The last one has its `stop` and its calls.
    public nonisolated func stream(to text: String, options: Options = .init()) -> Replies {
        stream(to: .text(text), options: options)
    }

    public nonisolated func stream(toResults results: [String], options: Options = .init())
        -> Replies
    {
        stream(to: .results(results), options: options)
    }

    enum Input {
        case text(String)
        case results([String])
    }

    // It never suspends, so no other call can enter a turn halfway.
    private func reply(to input: Input, options: Options, show: @Sendable (Reply) -> Void) throws
        -> Reply
    {
        try conversation.reply(to: input, options: options, show: show)
    }

    private nonisolated func stream(to input: Input, options: Options) -> Replies {
        AsyncThrowingStream(bufferingPolicy: .bufferingNewest(1)) { stream in
            let task = Task {
                do {
                    stream.yield(try await reply(to: input, options: options) { stream.yield($0) })
                    stream.finish()
                } catch {
                    stream.finish(throwing: error)
                }
            }
            stream.onTermination = { _ in task.cancel() }
        }
    }

    private static func load(
        _ folder: BundleFolder, facts: ChatFacts, computeUnits: MLComputeUnits?
    ) throws -> any LanguageModel {
        switch facts.interface {
        case "logits":
            return PaddedModel(
                try Network(folder, computeUnits: computeUnits), length: facts.sequenceLength)
        case "stateful", "swift-transformers":
            guard #available(iOS 18, macOS 15, *) else {
                throw CorefitError.invalid("this bundle needs iOS 18 or macOS 15")
            }
            return Network.Stateful(try Network(folder, computeUnits: computeUnits), facts: facts)
        default:
            throw CorefitError.invalid("this package cannot run the interface \(facts.interface)")
        }
    }

    static func forTemplate(tool: JSONValue) throws -> JSONValue {
        let function = tool["function"].members == nil ? tool : tool["function"]
        guard function["name"].string != nil, let members = function.members else {
            throw CorefitError.invalid("a tool has no name: \(tool)")
        }
        let schemaKeys = ["input_schema", "inputSchema"]  // Anthropic's and MCP's
        let renamed = members.filter { $0.key != "type" }.map {
            JSONValue.Member(schemaKeys.contains($0.key) ? "parameters" : $0.key, $0.value)
        }
        return ["type": "function", "function": .object(renamed)]
    }
}
