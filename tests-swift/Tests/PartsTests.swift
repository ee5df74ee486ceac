import CoreML
import XCTest

@testable import Corefit

final class JSONTests: XCTestCase {
    /// The expected texts are what Python's `json.dumps` gives.
    func testTheTemplatesFilterSpellsAsPython() {
        let value: JSONValue = ["z": "é/\"\n\u{1}🌊", "a": [1, 2.0, 1e-05, true, .null], "e": [:]]
        func spelled(_ options: [String: JSONValue]) -> String {
            ChatTemplate.toJSON([value.forTemplate], options.mapValues(\.forTemplate))
        }
        XCTAssertEqual(
            spelled([:]), #"{"z": "é/\"\n\u0001🌊", "a": [1, 2.0, 1e-05, true, null], "e": {}}"#)
        XCTAssertEqual(
            spelled(["sort_keys": true, "ensure_ascii": true, "separators": [",", ":"]]),
            #"{"a":[1,2.0,1e-05,true,null],"e":{},"z":"\u00e9/\"\n\u0001\ud83c\udf0a"}"#)
        XCTAssertEqual(
            ChatTemplate.toJSON(
                [(["a": [1, 2], "b": []] as JSONValue).forTemplate], ["indent": .int(2)]),
            "{\n  \"a\": [\n    1,\n    2\n  ],\n  \"b\": []\n}")
        XCTAssertEqual(ValueReader.whole(spelled(["ensure_ascii": true, "indent": 1])), value)
    }

    func testATemplatePrintsAsPython() {
        let value: JSONValue = ["a": ["it's", "'\"\n\\", true, .null, 2.0]]
        XCTAssertEqual(
            ChatTemplate.toString(value.forTemplate),
            #"{'a': ["it's", '\'"\n\\', True, None, 2.0]}"#)
        XCTAssertEqual([.string("it's"), .undefined].map(ChatTemplate.toString), ["it's", ""])
    }

    func testWhatIsNotJSONIsRefused() {
        let deep = String(repeating: "[", count: 100_000)
        for text in [
            "", "{", "[1,]", "[1 2]", "{a: 1}", "'a'", "007", "nan", "1e999", "True", #""\ud83c""#,
            #""\q""#, "1 1", deep,
        ] {
            XCTAssertNil(ValueReader.whole(text), String(text.prefix(20)))
        }
    }

    func testAToolInEachUsualSpelling() throws {
        let function: JSONValue = ["name": "tide", "parameters": ["type": "object"]]
        let wanted: JSONValue = ["type": "function", "function": function]
        for tool in [
            function, wanted,
            ["type": "function", "name": "tide", "inputSchema": ["type": "object"]],
        ] {
            XCTAssertEqual(try Chat.forTemplate(tool: tool), wanted)
        }
        XCTAssertThrowsError(try Chat.forTemplate(tool: ["description": "?"]))
    }
}

final class NetworkTests: XCTestCase {
    func testHalves() {
        let known: [UInt16: Float] = [
            0: 0, 1: 0x1p-24, 0x03FF: 0x3FFp-24, 0x3C00: 1, 0xC100: -2.5, 0x7BFF: 65504,
            0xFC00: -.infinity,
        ]
        for (bits, value) in known { XCTAssertEqual(Float(half: bits), value) }
        XCTAssert(Float(half: 0x7E00).isNaN)
    }

    func testComputeUnitsSuitTheBundle() {
        let cases: [(JSONValue, MLComputeUnits)] = [
            (
                ["interface": "stateful", "state_names": ["keyCache"], "activations": "int8"],
                .cpuAndGPU
            ),
            (["interface": "logits", "state_names": []], .cpuAndGPU),
            (
                ["interface": "logits", "state_names": [], "activations": "uint8"],
                .cpuAndNeuralEngine
            ),
            (["interface": "encoder", "target": "neural-engine"], .cpuAndNeuralEngine),
            (["interface": "encoder", "target": "gpu", "activations": "fp16"], .all),
        ]
        for (metadata, units) in cases {
            XCTAssertEqual(Network.computeUnits(for: metadata), units, "\(metadata)")
        }
    }
}

final class SamplerTests: XCTestCase {
    private let logits: [Float] = [0.1, 0.4, 0.3, 0.2].map { log($0) }

    private func sampler(_ settings: JSONValue, _ options: Chat.Options = .init(seed: 1)) throws
        -> Sampler
    {
        try Sampler(settings, options: options, stops: [], promptLength: 0)
    }

    func testWhatEachSettingKeeps() throws {
        let cases: [(JSONValue, [Int])] = [
            ([:], [1]),
            (["do_sample": true], [1, 2, 3, 0]),
            (["do_sample": true, "top_k": 3], [1, 2, 3]),
            (["do_sample": true, "top_p": 0.75], [1, 2, 3]),
            (["do_sample": true, "top_p": 0.75, "top_k": 3], [1, 2]),
            (["do_sample": true, "top_p": 0.75, "temperature": 0.5], [1, 2]),
            (["do_sample": true, "top_p": 0], [1]),
            (["do_sample": true, "min_p": 0.6], [1, 2]),
        ]
        for (settings, kept) in cases {
            XCTAssertEqual(
                try sampler(settings).candidates(from: logits, after: []).map(\.token), kept,
                "\(settings)")
        }
    }

    func testTheBestOfAWholeVocabularyKeepTheirTies() throws {
        let scores = (0..<5000).map { Float($0 * 7919 % 2500) / 100 }
        let found = try sampler(["do_sample": true, "top_k": 41]).candidates(
            from: scores, after: [])
        XCTAssertEqual(found.map { scores[$0.token] }, Array(scores.sorted(by: >).prefix(42)))
    }

    func testDrawsFollowTheProbabilities() throws {
        var sampler = try sampler([:], .init(temperature: 1, seed: 1))
        var shares = [0.0, 0, 0, 0]
        for _ in 0..<5000 { shares[try sampler.pick(from: logits, after: [])] += 1 / 5000 }
        for (share, logit) in zip(shares, logits) {
            XCTAssertEqual(share, Double(exp(logit)), accuracy: 0.025)
        }
    }

    func testBadValuesThrow() {
        XCTAssertThrowsError(try sampler([:]).candidates(from: [1, .nan], after: []))
        XCTAssertThrowsError(try sampler(["suppress_tokens": [0]]).candidates(from: [1], after: []))
        XCTAssertThrowsError(try sampler([:], .init(temperature: -1)))
        XCTAssertThrowsError(try sampler([:], .init(temperature: 1, topP: .nan)))
        XCTAssertThrowsError(try sampler([:], .init(topK: 5)))
        XCTAssertNoThrow(try sampler(["do_sample": true], .init(topK: 5)))
    }
}
