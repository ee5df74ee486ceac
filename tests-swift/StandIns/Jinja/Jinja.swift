// The part of swift-jinja that the package uses, over Python's Jinja.

import Python

public struct OrderedDictionary<Key: Hashable & Sendable, Value: Sendable>: Sequence, Sendable {
    private var pairs: [(key: Key, value: Value)] = []

    public init() {}
    public func makeIterator() -> some IteratorProtocol<(key: Key, value: Value)> {
        pairs.makeIterator()
    }

    public subscript(key: Key) -> Value? {
        get { pairs.first { $0.key == key }?.value }
        set { pairs = pairs.filter { $0.key != key } + (newValue.map { [(key, $0)] } ?? []) }
    }
}

public enum ObjectKey: Hashable, Sendable {
    case string(String)

    public var stringValue: String {
        switch self {
        case .string(let text): text
        }
    }
}

public final class Environment: Sendable {}

public enum Value: Sendable, Encodable {
    case null
    case undefined
    case boolean(Bool)
    case int(Int)
    case double(Double)
    case string(String)
    case array([Value])
    case object(OrderedDictionary<ObjectKey, Value>)
    case function(@Sendable ([Value], [String: Value], Environment) throws -> Value)

    /// Objects and floats are wrapped, to keep their order and their type.
    public func encode(to encoder: any Encoder) throws {
        var container = encoder.singleValueContainer()
        switch self {
        case .null, .undefined, .function: try container.encodeNil()
        case .boolean(let flag): try container.encode(flag)
        case .int(let number): try container.encode(number)
        case .double(let number): try container.encode(["float": number])
        case .string(let text): try container.encode(text)
        case .array(let items): try container.encode(items)
        case .object(let fields):
            try container.encode([
                "pairs": fields.map { [Value.string($0.key.stringValue), $0.value] }
            ])
        }
    }
}

public struct Template: Sendable {
    private let source: String

    public init(_ template: String) throws { source = template }

    public func render(_ context: [String: Value], environment: Environment? = nil) throws -> String
    {
        try python("render", source, context)
    }
}
