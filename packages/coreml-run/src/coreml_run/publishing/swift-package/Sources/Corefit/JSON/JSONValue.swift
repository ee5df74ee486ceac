import Foundation

/// JSON that keeps the order of its keys, since a model sees a tool's keys in that order.
public enum JSONValue: Sendable, Equatable {
    case null
    case bool(Bool)
    case int(Int)
    case double(Double)
    case string(String)
    case array([JSONValue])
    case object([Member])

    public struct Member: Sendable, Equatable {
        public let key: String
        public let value: JSONValue

        public init(_ key: String, _ value: JSONValue) {
            self.key = key
            self.value = value
        }
    }

    public init(contentsOf file: URL) throws {
        let text = String(decoding: try Data(contentsOf: file), as: UTF8.self)
        guard
            let value = ValueReader.whole(text.hasPrefix("\u{FEFF}") ? text.dropFirst() : text[...])
        else { throw CorefitError.invalid("\(file.path) is not JSON") }
        self = value
    }

    /// Null where there is no such key.
    public subscript(key: String) -> JSONValue { members?.last { $0.key == key }?.value ?? .null }

    public var bool: Bool? { if case .bool(let value) = self { value } else { nil } }
    public var int: Int? { if case .int(let value) = self { value } else { nil } }
    public var double: Double? {
        if case .double(let n) = self { n } else { int.map { Double($0) } }
    }
    public var string: String? { if case .string(let value) = self { value } else { nil } }
    public var array: [JSONValue]? { if case .array(let value) = self { value } else { nil } }
    public var members: [Member]? { if case .object(let value) = self { value } else { nil } }

    /// Reads a call's arguments, say, into a type of your own.
    public func decode<T: Decodable>(_ type: T.Type, with decoder: JSONDecoder = .init()) throws
        -> T
    {
        try decoder.decode(type, from: Data(description.utf8))
    }
}

extension JSONValue: CustomStringConvertible {
    public var description: String { JSONStyle().spell(self) }
}

extension JSONValue: ExpressibleByBooleanLiteral, ExpressibleByIntegerLiteral,
    ExpressibleByFloatLiteral, ExpressibleByStringLiteral, ExpressibleByArrayLiteral,
    ExpressibleByDictionaryLiteral
{
    public init(booleanLiteral value: Bool) { self = .bool(value) }
    public init(integerLiteral value: Int) { self = .int(value) }
    public init(floatLiteral value: Double) { self = .double(value) }
    public init(stringLiteral value: String) { self = .string(value) }
    public init(arrayLiteral values: JSONValue...) { self = .array(values) }
    public init(dictionaryLiteral pairs: (String, JSONValue)...) {
        self = .object(pairs.map { Member($0.0, $0.1) })
    }
}

/// The spelling of Python's `json.dumps`, which is the one that models are trained on.
struct JSONStyle {
    var indent: String?
    var comma = ", "
    var colon = ": "
    var sortsKeys = false
    var asciiOnly = false

    private static let escapes: [Unicode.Scalar: String] = [
        "\"": #"\""#, "\\": #"\\"#, "\n": #"\n"#, "\r": #"\r"#, "\t": #"\t"#, "\u{8}": #"\b"#,
        "\u{C}": #"\f"#,
    ]

    func spell(_ value: JSONValue, depth: Int = 0) -> String {
        switch value {
        case .null: return "null"
        case .bool(let flag): return String(flag)
        case .int(let number): return String(number)
        case .double(let number): return String(number)
        case .string(let text): return quoted(text)
        case .array(let items):
            return "[" + listed(items.map { spell($0, depth: depth + 1) }, depth: depth) + "]"
        case .object(let members):
            let ordered = sortsKeys ? members.sorted { $0.key < $1.key } : members
            let items = ordered.map { quoted($0.key) + colon + spell($0.value, depth: depth + 1) }
            return "{" + listed(items, depth: depth) + "}"
        }
    }

    private func listed(_ items: [String], depth: Int) -> String {
        guard let indent, !items.isEmpty else { return items.joined(separator: comma) }
        let outer = "\n" + String(repeating: indent, count: depth)
        let inner = outer + indent
        return inner + items.joined(separator: comma + inner) + outer
    }

    private func quoted(_ text: String) -> String {
        var result = "\""
        for scalar in text.unicodeScalars {
            if let escape = Self.escapes[scalar] {
                result += escape
            } else if scalar < " " || (asciiOnly && scalar > "~") {
                result += scalar.utf16.map { String(format: #"\u%04x"#, UInt32($0)) }.joined()
            } else {
                result.unicodeScalars.append(scalar)
            }
        }
        return result + "\""
    }
}
