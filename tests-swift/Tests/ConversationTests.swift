import XCTest

@testable import Corefit

/// A token is a Unicode scalar, and the model says what it is told to.
private final class Scripted: LanguageModel, ChatTokenizer {
    static let stop = 0
    let keepsState = true
    let hasRunningStates = false
    let specialIDs: Set = [stop]
    var script: [Int] = []
    var prompt = ""

    func encode(_ text: String) -> [Int] { text.unicodeScalars.map { Self.id(of: $0) } }
    func decode(_ ids: [Int]) -> String {
        String(String.UnicodeScalarView(ids.map { Self.scalars[$0] }))
    }

    func scores(after tokens: ArraySlice<Int>) throws -> [Float] {
        let written = tokens.endIndex - prompt.unicodeScalars.count
        var scores = [Float](repeating: 0, count: Self.scalars.count)
        scores[script.indices.contains(written) ? script[written] : Self.stop] = 1
        return scores
    }

    func reset() {}
    func mark() {}
    func returnToMark() {}

    static let file = URL(fileURLWithPath: #filePath)
        .appendingPathComponent("../../../packages/coreml-export-llm/tests/conversations.json")
        .standardized
    static let recorded = try! JSONValue(contentsOf: file)
    static let scalars: [Unicode.Scalar] =
        (0..<128).map { Unicode.Scalar(UInt8($0)) }
        + Set(recorded.description.unicodeScalars).filter { !$0.isASCII }
    static func id(of scalar: Unicode.Scalar) -> Int { scalars.firstIndex(of: scalar)! }
}

/// The recordings that also test `coreml-export-llm chat`.
final class ConversationTests: XCTestCase {
    func testRecordedConversations() async throws {
        let conversations = try XCTUnwrap(Scripted.recorded.array)
        XCTAssertGreaterThan(conversations.count, 10)
        for recorded in conversations {
            let player = try Player(recorded)
            let name = recorded["name"].description
            for step in recorded["steps"].array ?? [] {
                // A task of its own, which a step may cancel.
                let outcome = await Task { await player.play(step) }.value
                XCTAssertEqual(
                    outcome.sorted, (step["error"] == .null ? step["reply"] : step["error"]).sorted,
                    name)
            }
            let history = await player.history
            XCTAssertEqual(history.sorted, recorded["messages"].sorted, name)
        }
    }

    func testACancellationBeforeTheFirstTokenLeavesTheHistory() async throws {
        let player = try Player(try XCTUnwrap(Scripted.recorded.array?.first))
        let before = await player.history
        let reply = await Task {
            await player.play(["user": "Hi", "says": "Hello", "cancel_after": 0])
        }.value
        let after = await player.history
        XCTAssertEqual([reply["stop"], reply["new_tokens"], after], ["interrupted", 0, before])
    }
}

private actor Player {
    private let model: Scripted
    private let conversation: Conversation
    private let options: Chat.Options

    init(_ recorded: JSONValue) throws {
        let model = Scripted()
        let decoder = JSONDecoder()
        decoder.keyDecodingStrategy = .convertFromSnakeCase
        let metadata: JSONValue = [
            "interface": "stateful", "sequence_length": recorded["context"], "max_query_length": 50,
            "state_names": [], "logits_width": 9999, "vocab_size": 9999, "eos_token_ids": [0],
            "special_tokens": [[], []], "chat": recorded["chat"],
        ]
        func render(_ variables: [String: JSONValue]) -> String {
            let lines = variables["messages"]!.array!.map {
                "\($0["role"].string!):\($0["content"].string!)\n"
            }
            let text = lines.joined() + "assistant:" + recorded["opening"].string!
            if !text.contains(Conversation.probe) { model.prompt = text }
            return text
        }
        conversation = try Conversation(
            facts: metadata.decode(ChatFacts.self, with: decoder), settings: .null,
            tokenizer: model,
            template: render, model: model, system: recorded["system"].string,
            tools: recorded["tools"].array ?? [])
        options = .init(maxNewTokens: recorded["max_new_tokens"].int)
        self.model = model
    }

    var history: JSONValue {
        let messages = conversation.messages.map { $0.json(asParts: false).members! }
        return .array(messages.map { .object($0.filter { $0.key != "thinking" }) })
    }

    func play(_ step: JSONValue) -> JSONValue {
        if step["reset"] == true {
            conversation.reset()
            return .null
        }
        func cancel(after tokens: Int) {
            if tokens == step["cancel_after"].int { withUnsafeCurrentTask { $0?.cancel() } }
        }

        model.script = model.encode(step["says"].string ?? "")
        let results = step["results"].array?.compactMap(\.string) ?? []
        let input = step["user"].string.map(Chat.Input.text) ?? .results(results)
        var shown: [Chat.Reply] = []
        do {
            cancel(after: 0)
            let reply = try conversation.reply(to: input, options: options) {
                shown.append($0)
                cancel(after: $0.newTokens)
            }
            for (earlier, later) in zip(shown, shown.dropFirst() + [reply]) {
                XCTAssert(
                    later.text.hasPrefix(earlier.text) && later.thought.hasPrefix(earlier.thought),
                    "\(step)")
            }
            let calls = reply.toolCalls.map { call -> JSONValue in
                ["id": .string(call.id), "name": .string(call.name), "arguments": call.arguments]
            }
            return [
                "text": .string(reply.text), "thought": .string(reply.thought),
                "tool_calls": .array(calls),
                "unread_calls": .int(reply.unreadCalls), "stop": .string(reply.stop!.rawValue),
                "prompt_tokens": .int(reply.promptTokens),
                "cached_tokens": .int(reply.cachedTokens),
                "new_tokens": .int(reply.newTokens), "dropped_turns": .int(reply.droppedTurns),
            ]
        } catch CorefitError.contextFull {
            return "context_full"
        } catch {
            return error.localizedDescription.contains("one result")
                ? "results" : .string("\(error)")
        }
    }
}

extension JSONValue {
    fileprivate var sorted: String { JSONStyle(sortsKeys: true).spell(self) }
}
