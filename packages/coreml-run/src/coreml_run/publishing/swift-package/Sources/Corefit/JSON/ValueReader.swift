import Foundation

/// Reads values from a text, in order: JSON, or the looser forms in which some models write calls.
struct ValueReader {
    enum Dialect {
        case json
        /// Bare keys, and a token around raw text.
        case gemma
        /// Single quotes, tuples, a closing comma, `True` and `None`.
        case python
    }

    private static let deepest = 64
    private static let escapes: [UInt8: String] = [
        .init(ascii: "n"): "\n", .init(ascii: "r"): "\r", .init(ascii: "t"): "\t",
        .init(ascii: "b"): "\u{8}", .init(ascii: "f"): "\u{C}", .init(ascii: "\\"): "\\",
        .init(ascii: "\""): "\"",
    ]

    private var rest: ArraySlice<UInt8>
    private let dialect: Dialect

    init(_ text: some StringProtocol, dialect: Dialect = .json) {
        rest = ArraySlice(text.utf8)
        self.dialect = dialect
    }

    static func whole(_ text: some StringProtocol) -> JSONValue? {
        var reader = ValueReader(text)
        let value = reader.value()
        return reader.isAtEnd() ? value : nil
    }

    mutating func isAtEnd() -> Bool {
        rest = rest.drop { $0 == 32 || (9...13).contains($0) }
        return rest.isEmpty
    }

    /// Passes `mark`, if it is next after any spaces.
    mutating func take(_ mark: String) -> Bool { !isAtEnd() && takeHere(mark) }

    /// The text before the next `mark`, which is passed too if `taking`.
    mutating func text(before mark: String, taking: Bool = true) -> String? {
        guard let end = rest.indices.first(where: { rest[$0...].starts(with: mark.utf8) }) else {
            return nil
        }
        defer { rest = rest[(taking ? end + mark.utf8.count : end)...] }
        return String(decoding: rest[..<end], as: UTF8.self)
    }

    /// A name, or a number: letters, digits and `_.+-`.
    mutating func word() -> String? {
        guard !isAtEnd() else { return nil }
        let word = rest.prefix { byte in
            let character = Character(Unicode.Scalar(byte))
            return byte > 127 || character.isLetter || character.isNumber
                || "_.+-".contains(character)
        }
        rest = rest[word.endIndex...]
        return word.isEmpty ? nil : String(decoding: word, as: UTF8.self)
    }

    mutating func skipByte() { rest = rest.dropFirst() }

    /// Items with commas between them, up to `closing`.
    mutating func list<Item>(upTo closing: String, _ item: (inout Self) -> Item?) -> [Item]? {
        var items: [Item] = []
        if take(closing) { return items }
        while let next = item(&self) {
            items.append(next)
            let goesOn = take(",")
            if (!goesOn || dialect == .python) && take(closing) { return items }
            if !goesOn { break }
        }
        return nil
    }

    mutating func value(depth: Int = 0) -> JSONValue? {
        guard depth < Self.deepest else { return nil }
        if take("{") { return list(upTo: "}") { $0.member(depth: depth + 1) }.map { .object($0) } }
        if take("[") { return list(upTo: "]") { $0.value(depth: depth + 1) }.map { .array($0) } }
        if dialect == .python, take("(") {
            return list(upTo: ")") { $0.value(depth: depth + 1) }.map { .array($0) }
        }
        if let quote = openQuote() { return string(upTo: quote).map { .string($0) } }
        guard let word = word() else { return nil }
        if let named = Self.constant(word, python: dialect == .python) { return named }
        // Swift also reads "+1", "007", "0x1p3" and "nan".
        guard
            word.range(of: #"^-?(0|[1-9]\d*)(\.\d+)?([eE][-+]?\d+)?$"#, options: .regularExpression)
                != nil
        else { return nil }
        if let whole = Int(word) { return .int(whole) }
        return Double(word).flatMap { $0.isFinite ? .double($0) : nil }
    }

    static func constant(_ word: String, python: Bool) -> JSONValue? {
        let json: [String: JSONValue] = ["true": true, "false": false, "null": .null]
        let others: [String: JSONValue] = ["True": true, "False": false, "None": .null]
        return json[word] ?? (python ? others[word] : nil)
    }

    private mutating func member(depth: Int) -> JSONValue.Member? {
        var key: String?
        if let quote = openQuote() {
            key = string(upTo: quote)
        } else if dialect == .gemma {
            key = word()
        }
        guard let key, take(":"), let value = value(depth: depth) else { return nil }
        return .init(key, value)
    }

    private mutating func openQuote() -> String? {
        let quotes =
            switch dialect {
            case .json: ["\""]
            case .gemma: ["\"", "<|\"|>", "<escape>"]
            case .python: ["\"\"\"", "'''", "\"", "'"]
            }
        return quotes.first { take($0) }
    }

    private mutating func string(upTo quote: String) -> String? {
        if quote.hasPrefix("<") { return text(before: quote) }
        var bytes: [UInt8] = []
        while !takeHere(quote) {
            guard let byte = rest.popFirst(), byte >= 32 || dialect == .python else { return nil }
            if byte != UInt8(ascii: "\\") {
                bytes.append(byte)
            } else if let escaped = escape() {
                bytes += escaped.utf8
            } else {
                return nil
            }
        }
        return String(decoding: bytes, as: UTF8.self)
    }

    /// What follows a backslash.
    private mutating func escape() -> String? {
        if let known = rest.first.flatMap({ Self.escapes[$0] }) {
            skipByte()
            return known
        }
        if takeHere("u") {
            guard var code = hexadecimal(digits: 4) else { return nil }
            if (0xD800..<0xDC00).contains(code) {
                guard takeHere("\\u"), let low = hexadecimal(digits: 4), low >> 10 == 0x37 else {
                    return nil
                }
                code = 0x10000 + (code & 0x3FF) << 10 + (low & 0x3FF)
            }
            return Unicode.Scalar(code).map { String($0) }
        }
        guard dialect == .python else { return takeHere("/") ? "/" : nil }
        for (letter, digits) in [("x", 2), ("U", 8)] where takeHere(letter) {
            return hexadecimal(digits: digits).flatMap { Unicode.Scalar($0) }.map { String($0) }
        }
        return takeHere("'") ? "'" : "\\"
    }

    private mutating func hexadecimal(digits: Int) -> UInt32? {
        defer { rest = rest.dropFirst(digits) }
        return UInt32(String(decoding: rest.prefix(digits), as: UTF8.self), radix: 16)
    }

    private mutating func takeHere(_ mark: String) -> Bool {
        guard rest.starts(with: mark.utf8) else { return false }
        rest = rest.dropFirst(mark.utf8.count)
        return true
    }
}
