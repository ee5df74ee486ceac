// The part of swift-transformers' Hub that the package uses.

import Foundation

public struct Config: Sendable, Decodable, ExpressibleByBooleanLiteral,
    ExpressibleByDictionaryLiteral, ExpressibleByStringLiteral
{
    private var value: (any Sendable)?

    public init(_ value: String) { self.value = value }
    public init(_ value: [String: Config]) { self.value = value }
    public init(stringLiteral value: String) { self.value = value }
    public init(booleanLiteral value: Bool) { self.value = value }
    public init(dictionaryLiteral elements: (String, Config)...) {
        value = Dictionary(uniqueKeysWithValues: elements)
    }

    public init(from decoder: any Decoder) throws {
        let container = try decoder.singleValueContainer()
        let types: [any (Decodable & Sendable).Type] = [
            Int.self, String.self, Bool.self, [Config].self, [String: Config].self,
        ]
        for type in types where value == nil { value = try? container.decode(type) }
    }

    public subscript(index: String) -> Config { (value as? [String: Config])?[index] ?? [:] }
    public func string() -> String? { value as? String }
    public func integer() -> Int? { value as? Int }
    public func boolean() -> Bool? { value as? Bool }
    public func dictionary(or: [String: Config]) -> [String: Config] {
        value as? [String: Config] ?? or
    }
    public func array() -> [Config]? { value as? [Config] }
}

public final class LanguageModelConfigurationFromHub: Sendable {
    private let file: URL

    public init(modelFolder: URL) { file = modelFolder.appendingPathComponent("tokenizer.json") }

    public var tokenizerData: Config {
        get async throws {
            var data = try JSONDecoder().decode([String: Config].self, from: Data(contentsOf: file))
            data["path"] = Config(file.path)  // for Python to load
            return Config(data)
        }
    }
}
