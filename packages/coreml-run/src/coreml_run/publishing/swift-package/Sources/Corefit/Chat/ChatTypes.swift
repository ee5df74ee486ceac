extension Chat {
    /// For one reply. What is left out is as the model's own settings have it.
    public struct Options: Sendable {
        public var thinking: Bool?
        public var maxNewTokens: Int?
        /// 0 takes the likeliest token.
        public var temperature: Double?
        public var topK: Int?
        public var topP: Double?
        /// Makes a sampled reply repeatable.
        public var seed: UInt64?
        /// Further variables for the chat template.
        public var additionalContext: [String: JSONValue]

        public init(
            thinking: Bool? = nil, maxNewTokens: Int? = nil, temperature: Double? = nil,
            topK: Int? = nil,
            topP: Double? = nil, seed: UInt64? = nil, additionalContext: [String: JSONValue] = [:]
        ) {
            self.thinking = thinking
            self.maxNewTokens = maxNewTokens
            self.temperature = temperature
            self.topK = topK
            self.topP = topP
            self.seed = seed
            self.additionalContext = additionalContext
        }
    }

    public enum Stop: String, Sendable {
        /// The model ended its turn.
        case end
        /// It reached `maxNewTokens`.
        case length
        /// It reached the end of the context.
        case context
        /// Its task was cancelled.
        case interrupted
    }

    public struct Reply: Sendable, Equatable {
        public var text = ""
        public var thought = ""
        public var toolCalls: [ToolCall] = []
        /// Calls that could not be read, and so are still in `text`.
        public var unreadCalls = 0
        /// Nil while the reply is being written.
        public var stop: Stop?
        public var promptTokens = 0
        /// Those of the prompt's tokens that were not run again.
        public var cachedTokens = 0
        public var newTokens = 0
        /// How many of the oldest turns made way for this one.
        public var droppedTurns = 0
    }

    /// A model may name any tool and any arguments, so check both before you act on them.
    public struct ToolCall: Sendable, Equatable, Identifiable {
        public let id: String
        public let name: String
        public let arguments: JSONValue
    }

    public struct Message: Sendable, Equatable {
        public enum Role: String, Sendable {
            case system, user, assistant, tool
        }

        public var role: Role
        public var content: String
        public var thought = ""
        public var toolCalls: [ToolCall] = []
        /// The call whose result this is.
        public var answers: ToolCall?

        func json(asParts: Bool) -> JSONValue {
            let text = JSONValue.string(content)
            var members: [JSONValue.Member] = [
                .init("role", .string(role.rawValue)),
                .init("content", asParts ? [["type": "text", "text": text]] : text),
            ]
            if !thought.isEmpty {  // templates read it under either name
                members += ["reasoning_content", "thinking"].map { .init($0, .string(thought)) }
            }
            if !toolCalls.isEmpty {
                let calls = toolCalls.map { call -> JSONValue in
                    let function: JSONValue = [
                        "name": .string(call.name), "arguments": call.arguments,
                    ]
                    return ["id": .string(call.id), "type": "function", "function": function]
                }
                members.append(.init("tool_calls", .array(calls)))
            }
            if let answers {
                members += [
                    .init("tool_call_id", .string(answers.id)),
                    .init("name", .string(answers.name)),
                ]
            }
            return .object(members)
        }
    }
}
