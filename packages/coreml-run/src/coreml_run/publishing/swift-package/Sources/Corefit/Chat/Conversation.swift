import Foundation

protocol ChatTokenizer {
    var specialIDs: Set<Int> { get }
    func encode(_ text: String) -> [Int]
    func decode(_ ids: [Int]) -> String
}

/// A chat's history and its turns. Each turn renders all messages again, and runs the tokens
/// past those in the cache.
final class Conversation {
    typealias Render = ([String: JSONValue]) throws -> String

    static let probe = "73914628505"  // digits, which no escaping or change of case touches

    private(set) var messages: [Chat.Message] = []
    private let facts: ChatFacts
    private let settings: JSONValue
    private let tokenizer: any ChatTokenizer
    private let template: Render?
    private let stepper: Stepper
    private let reader: ReplyReader
    private var pendingCalls: [Chat.ToolCall] = []
    private var callsMade = 0

    init(
        facts: ChatFacts, settings: JSONValue, tokenizer: any ChatTokenizer, template: Render?,
        model: any LanguageModel, system: String?, tools: [JSONValue]
    ) throws {
        self.facts = facts
        self.settings = settings
        self.tokenizer = tokenizer
        self.template = template
        stepper = Stepper(model, facts: facts)
        reader = ReplyReader(marks: facts.chat, tools: tools)
        if let system {
            guard template != nil else {
                throw CorefitError.invalid("a system message needs a chat template")
            }
            messages = [.init(role: .system, content: system)]
            try requireShown(
                messages + [.init(role: .user, content: "?")], at: 0..<1, options: .init())
        }
        _ = try Sampler(settings, options: .init(), stops: [], promptLength: 0)
    }

    func reset() {
        messages.removeAll { $0.role != .system }
        pendingCalls = []
        callsMade = 0
    }

    func reply(to input: Chat.Input, options: Chat.Options, show: (Chat.Reply) -> Void) throws
        -> Chat.Reply
    {
        let asked = try messages + newMessages(for: input)
        let usual = template == nil ? 128 : 512
        let limit = options.maxNewTokens ?? settings["max_new_tokens"].int
        let (kept, text, prompt) = try fitting(asked, answer: limit ?? usual, options: options)
        let most = limit ?? (settings["max_length"].int ?? prompt.count + usual) - prompt.count
        guard most > 0 else {
            throw CorefitError.invalid("no new token is allowed; set maxNewTokens")
        }
        try requireShown(
            kept, at: kept.count - (asked.count - messages.count)..<kept.count, options: options)
        var sampler = try Sampler(
            settings, options: options, stops: facts.eosTokenIds, promptLength: prompt.count)

        var reply = Chat.Reply(promptTokens: prompt.count)
        var tokens = prompt
        var written = ""
        let opening = reader.opening(after: text)
        let closing = facts.chat?.closing ?? ""
        let given = settings["stop_strings"]
        let stopTexts = (given.array ?? [given]).compactMap(\.string)
        do {
            let fed = stepper.fed
            // What opens an answer is often rendered otherwise once the answer is past.
            var scores = try stepper.start(prompt) {
                try encode(render(kept, asking: false, options: options))
            }
            reply.cachedTokens = max(0, prompt.count - (stepper.fed - fed))
            while true {
                // A table may have rows that are no token. transformers leaves them in, and a
                // model's own settings are followed exactly as it follows them.
                if settings == .null { scores = Array(scores.prefix(facts.vocabSize)) }
                let token = try sampler.pick(from: scores, after: tokens)
                if facts.eosTokenIds.contains(token) { break }
                tokens.append(token)
                reply.newTokens += 1
                written = decode(tokens, from: prompt.count)
                if let (before, _) = written.parted(at: closing) {
                    written = before
                    break
                }
                if stopTexts.contains(where: { written.parted(at: $0) != nil }) { break }

                var whole = written.withoutBeginning(of: closing).unicodeScalars
                while whole.last == "\u{FFFD}" { whole.removeLast() }  // more bytes may follow
                let parts = reader.read(opening + String(whole), finished: false)
                if (parts.text, parts.thought) != (reply.text, reply.thought) {
                    (reply.text, reply.thought) = (parts.text, parts.thought)
                    show(reply)
                }
                if reply.newTokens == most || tokens.count > facts.sequenceLength {
                    reply.stop = reply.newTokens == most ? .length : .context
                    break
                }
                scores = try stepper.scores(after: tokens)
            }
            reply.stop = reply.stop ?? .end
        } catch is CancellationError {
            reply.stop = .interrupted
            if reply.newTokens == 0 { return reply }
        }
        reply.droppedTurns =
            asked.filter { $0.role == .user }.count - kept.filter { $0.role == .user }.count
        messages = kept + [close(&reply, with: reader.read(opening + written, finished: true))]
        return reply
    }

    private func newMessages(for input: Chat.Input) throws -> [Chat.Message] {
        switch input {
        case .text(let text):
            return [.init(role: .user, content: text)]
        case .results(let results):
            guard results.count == pendingCalls.count, !results.isEmpty else {
                throw CorefitError.invalid(
                    "each tool call takes one result: the last reply made \(pendingCalls.count), "
                        + "and \(results.count) came")
            }
            return zip(pendingCalls, results).map { .init(role: .tool, content: $1, answers: $0) }
        }
    }

    /// Without as many of the oldest turns as the answer needs, up to a quarter of the context.
    private func fitting(
        _ messages: [Chat.Message], answer: Int, options: Chat.Options
    ) throws -> (kept: [Chat.Message], text: String, prompt: [Int]) {
        let context = facts.sequenceLength
        // No token has a thousand bytes, so such a message need not even be tokenized.
        if messages.contains(where: { $0.content.utf8.count > 1024 * context }) {
            throw CorefitError.contextFull(context: context)
        }
        var kept = messages
        while true {
            let text = try render(kept, asking: true, options: options)
            let prompt = encode(text)
            let starts = kept.indices.filter { kept[$0].role == .user }
            if prompt.count > context - min(answer, context / 4), starts.count > 1 {
                kept.removeSubrange(starts[0]..<starts[1])
                continue
            }
            guard prompt.count <= context else { throw CorefitError.contextFull(context: context) }
            guard let highest = prompt.max() else {
                throw CorefitError.invalid("the prompt is empty")
            }
            guard highest < facts.logitsWidth else {
                throw CorefitError.invalid(
                    "the model has no weights for the token \(tokenizer.decode([highest]))")
            }
            return (kept, text, prompt)
        }
    }

    private func render(_ messages: [Chat.Message], asking: Bool, options: Chat.Options) throws
        -> String
    {
        if options.thinking != nil, facts.chat?.thinkingSwitch != true {
            throw CorefitError.invalid("this model has no thinking switch")
        }
        guard let template else {
            return messages.enumerated().map {
                ($0 > 0 && $1.role == .user ? "\n" : "") + $1.content
            }.joined()
        }
        var variables = options.additionalContext
        variables["messages"] = .array(
            messages.map { $0.json(asParts: facts.chat?.contentParts == true) })
        variables["add_generation_prompt"] = .bool(asking)
        if let thinking = options.thinking {
            for name in ["enable_thinking", "thinking"] { variables[name] = .bool(thinking) }
        }
        return try template(variables)
    }

    /// Templates silently skip a role that they do not know.
    private func requireShown(
        _ messages: [Chat.Message], at places: Range<Int>, options: Chat.Options
    ) throws {
        for place in places where messages[place].role != .user {
            var marked = messages
            marked[place].content += Self.probe
            guard try render(marked, asking: true, options: options).contains(Self.probe) else {
                throw CorefitError.invalid(
                    "the chat template leaves out a \(messages[place].role) message")
            }
        }
    }

    private func encode(_ text: String) -> [Int] {
        let ids = tokenizer.encode(text)
        return template == nil ? Array(facts.specialTokens.joined(separator: ids)) : ids
    }

    private func decode(_ tokens: [Int], from start: Int) -> String {
        func isShown(_ id: Int) -> Bool {
            if tokenizer.specialIDs.contains(id) {
                return facts.chat?.markTokenIds.contains(id) == true
            }
            return id < facts.vocabSize
        }

        let answer = tokens[start...].filter(isShown)
        // SentencePiece drops the space before a first word, which a running text must keep.
        guard template == nil, let last = tokens[..<start].last(where: isShown) else {
            return tokenizer.decode(answer)
        }
        let known = tokenizer.decode([last]).unicodeScalars.count
        return String(tokenizer.decode([last] + answer).unicodeScalars.dropFirst(known))
    }

    /// Completes the reply, and gives it as the history holds it.
    private func close(_ reply: inout Chat.Reply, with parts: ReplyReader.Parts) -> Chat.Message {
        pendingCalls = parts.calls.map { name, arguments in
            callsMade += 1
            // Mistral's templates want nine characters.
            return .init(
                id: String(format: "call%05ld", callsMade), name: name, arguments: arguments)
        }
        reply.text = parts.text
        reply.thought = parts.thought
        reply.toolCalls = pendingCalls
        reply.unreadCalls = parts.unreadCalls
        if parts.text.isEmpty, !parts.thought.isEmpty, pendingCalls.isEmpty,
            let marks = facts.chat?.thought
        {
            // Mistral's templates refuse an empty answer.
            return .init(role: .assistant, content: marks.start + parts.thought + marks.end)
        }
        if pendingCalls.isEmpty || facts.chat?.calls?.asFields == true {
            return .init(
                role: .assistant, content: parts.text, thought: parts.thought,
                toolCalls: pendingCalls)
        }
        return .init(
            role: .assistant, content: parts.pastThought.trimmedStart.trimmedEnd,
            thought: parts.thought)
    }
}
