// The Swift of the cards and the guide, so that a compiler sees it. Python tests hold them to this.

import Corefit
import Foundation

func cards(bundle: URL) async throws -> [Any] {
    let chat = try await Chat(bundle: bundle)
    for try await soFar in chat.stream(to: "Hello") { print(soFar.text) }

    let embedder = try await Embedder(bundle: bundle)
    let vector = try await embedder.embed("Some text").vector

    let classifier = try await Classifier(bundle: bundle)
    let scores = try await classifier.classify("Some text").scores

    let tagger = try await Tagger(bundle: bundle)
    let entities = try await tagger.tag("Some text").entities

    let answerer = try await Answerer(bundle: bundle)
    let answer = try await answerer.answer("A question", in: "A passage").span.text
    return [vector, scores, entities, answer]
}

@MainActor
final class Assistant {
    var answer = ""
    private let chat: Chat

    init() async throws {
        let bundle = Bundle.main.url(forResource: "Model", withExtension: "bundle")!
        chat = try await Chat(bundle: bundle, system: "Be brief.")
    }

    func ask(_ question: String) async throws {
        for try await soFar in chat.stream(to: question) { answer = soFar.text }
    }
}

func tools(bundle: URL, tides: (String?) -> String) async throws {
    let tide: JSONValue = [
        "name": "tide", "description": "The next high tide at a port.",
        "parameters": ["type": "object", "properties": ["port": ["type": "string"]]],
    ]
    let chat = try await Chat(bundle: bundle, tools: [tide])
    var reply = try await chat.reply(to: "When is high tide in Brest?")
    if !reply.toolCalls.isEmpty {
        let results = reply.toolCalls.map { tides($0.arguments["port"].string) }
        reply = try await chat.reply(toResults: results)
    }
}
