import Corefit
import Foundation

/// `drive JOB.json` calls a bundle as an app would. It prints a line for each step, with the
/// keys of `coreml-export-llm chat --json` and `coreml-run predict`.
@main
struct Drive {
    typealias Step = @Sendable (JSONValue) async throws -> JSONValue

    static func main() async throws {
        let job = try JSONValue(contentsOf: URL(fileURLWithPath: CommandLine.arguments[1]))
        do {
            let run = try await open(job)
            for step in job["steps"].array ?? [] {
                do { say(try await run(step)) } catch {
                    say(["error": .string(error.localizedDescription)])
                }
            }
        } catch {
            say(["error": .string(error.localizedDescription)])
        }
    }

    static func say(_ answer: JSONValue) {
        FileHandle.standardOutput.write(Data("\(["answer": answer] as JSONValue)\n".utf8))
    }

    static func open(_ job: JSONValue) async throws -> Step {
        let bundle = URL(fileURLWithPath: job["bundle"].string ?? "")
        switch job["task"].string {
        case "embed":
            let embedder = try await Embedder(bundle: bundle)
            return { step in
                let first = try await embedder.embed(step.text, prompt: step["prompt"].string)
                guard let pair = step["pair"].string else {
                    return ["embedding": .array(first.vector.map(number)), "cut": .bool(first.cut)]
                }
                let second = try await embedder.embed(pair, prompt: step["prompt"].string)
                let score = embedder.similarity(first.vector, second.vector)
                return ["score": number(score), "cut": .bool(first.cut || second.cut)]
            }
        case "classify":
            let classifier = try await Classifier(bundle: bundle)
            return { step in
                let found = try await classifier.classify(step.text, step["pair"].string)
                return [
                    "label": .string(found.label), "score": number(found.score),
                    "labels": .array(found.labels.map { .string($0) }), "cut": .bool(found.cut),
                    "scores": .object(found.scores.map { .init($0.label, number($0.score)) }),
                ]
            }
        case "classify-tokens":
            let tagger = try await Tagger(bundle: bundle)
            return { step in
                let found = try await tagger.tag(step.text, prompt: step["prompt"].string)
                return [
                    "entities": .array(found.entities.map(json)),
                    "tokens": .array(found.tokens.map(json)),
                ]
            }
        case "answer":
            let answerer = try await Answerer(bundle: bundle)
            return { step in
                let found = try await answerer.answer(step.text, in: step["pair"].string ?? "")
                return [
                    "answer": .string(found.span.text),
                    "start": .int(found.span.offsets.lowerBound),
                    "end": .int(found.span.offsets.upperBound), "score": number(found.score),
                    "no_answer_score": number(found.noAnswerScore), "cut": .bool(found.cut),
                ]
            }
        default:
            let chat = try await Chat(
                bundle: bundle, system: job["system"].string, tools: job["tools"].array ?? [])
            let options = Chat.Options(
                thinking: job["thinking"].bool, maxNewTokens: job["max_new_tokens"].int,
                temperature: job["temperature"].double, seed: job["seed"].int.map { UInt64($0) },
                additionalContext: job["variable"].string.map { [$0: true] } ?? [:])
            return { try await turn($0, of: chat, options: options) }
        }
    }

    static func turn(_ step: JSONValue, of chat: Chat, options: Chat.Options) async throws
        -> JSONValue
    {
        if step["reset"] == true { await chat.reset() }
        if let results = step["results"].array {
            return json(
                try await chat.reply(toResults: results.compactMap(\.string), options: options))
        }
        var last: Chat.Reply?
        for try await reply in chat.stream(to: step.text, options: options) {
            precondition(
                reply.text.utf8.starts(with: (last?.text ?? "").utf8), "a reply only grows")
            last = reply
            if step["leave"] == true { break }
        }
        return last.map(json) ?? .null
    }

    static func json(_ reply: Chat.Reply) -> JSONValue {
        let calls = reply.toolCalls.map { call -> JSONValue in
            ["id": .string(call.id), "name": .string(call.name), "arguments": call.arguments]
        }
        return [
            "text": .string(reply.text), "thought": .string(reply.thought),
            "tool_calls": .array(calls),
            "unread_calls": .int(reply.unreadCalls),
            "stop": reply.stop.map { .string($0.rawValue) } ?? .null,
            "prompt_tokens": .int(reply.promptTokens), "cached_tokens": .int(reply.cachedTokens),
            "new_tokens": .int(reply.newTokens), "dropped_turns": .int(reply.droppedTurns),
        ]
    }

    static func json(_ found: Tagger.Labelled) -> JSONValue {
        [
            "text": .string(found.span.text), "start": .int(found.span.offsets.lowerBound),
            "end": .int(found.span.offsets.upperBound), "label": .string(found.label),
            "score": number(found.score),
        ]
    }

    static func number(_ value: Float) -> JSONValue { .double(Double(value)) }
}

extension JSONValue {
    var text: String { self["text"].string ?? "" }
}
