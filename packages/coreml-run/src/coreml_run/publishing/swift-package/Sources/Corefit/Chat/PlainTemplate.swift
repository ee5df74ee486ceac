import Foundation

/// A template without comments or whitespace control, which swift-jinja gets wrong for Llama 3,
/// Gemma 4 and Mistral. Its texts are trimmed here as Jinja trims them, and come as a variable.
struct PlainTemplate {
    static let textsVariable = "corefit_texts"
    /// Prints a value as Python does.
    static let stringFilter = "corefit_string"

    private(set) var source = ""
    private(set) var texts: [String] = []

    init(_ template: String) throws {
        let literal = #""(?:[^"\\]|\\.)*+"|'(?:[^'\\]|\\.)*+'"#
        let expression = #"\{\{(?:\#(literal)|\{(?:\#(literal)|[^{}])*\}|[^"'])*?\}\}"#
        let block = #"\{%(?:\#(literal)|[^"'])*?%\}"#
        let tags = try NSRegularExpression(
            pattern: #"\#(expression)|\#(block)|\{#.*?#\}"#, options: .dotMatchesLineSeparators)

        let lines = template.replacingOccurrences(of: "\r\n", with: "\n")
        let whole = NSString(string: lines.hasSuffix("\n") ? String(lines.dropLast()) : lines)
        var position = 0
        var previous = ""
        for match in tags.matches(in: String(whole), range: NSRange(0..<whole.length)) {
            let tag = whole.substring(with: match.range)
            let text = whole.substring(with: NSRange(position..<match.range.location))
            add(text, after: previous, before: tag)
            add(tag: tag)
            (position, previous) = (match.range.upperBound, tag)
        }
        add(whole.substring(from: position), after: previous, before: "")
    }

    /// transformers sets `lstrip_blocks` and `trim_blocks`, which a tag's `+` turns off.
    private mutating func add(_ whole: String, after previous: String, before next: String) {
        var text = whole
        if next.matches(#"\A\{.-"#) {
            text = text.trimmedEnd
        } else if next.matches(#"\A\{[%#](?!\+)"#) {
            let indent = previous.isEmpty ? #"(\A|\n)[ \t]+\z"# : #"(\n)[ \t]+\z"#
            text = text.replacingOccurrences(of: indent, with: "$1", options: .regularExpression)
        }
        if previous.matches(#"-.\}\z"#) {
            text = text.trimmedStart
        } else if previous.matches(#"(?<!\+)[%#]\}\z"#), text.hasPrefix("\n") {
            text.removeFirst()
        }
        if text.isEmpty { return }
        source += "{{ \(Self.textsVariable)[\(texts.count)] }}"
        texts.append(text)
    }

    private mutating func add(tag: String) {
        let inner = tag.replacingOccurrences(
            of: #"\A\{.[-+]?|[-+]?.\}\z"#, with: "", options: .regularExpression
        ).replacingOccurrences(
            of: #"\|\s*string\b"#, with: "| \(Self.stringFilter)", options: .regularExpression)
        if tag.hasPrefix("{{") { source += "{{ (\(inner)) | \(Self.stringFilter) }}" }
        if tag.hasPrefix("{%") { source += "{% \(inner) %}" }
    }

    /// Python's `repr`.
    static func spell(_ value: JSONValue) -> String {
        switch value {
        case .null: return "None"
        case .bool(let flag): return flag ? "True" : "False"
        case .int, .double: return value.description
        case .array(let items): return "[" + items.map(spell).joined(separator: ", ") + "]"
        case .object(let members):
            let pairs = members.map { spell(.string($0.key)) + ": " + spell($0.value) }
            return "{" + pairs.joined(separator: ", ") + "}"
        case .string(let text):
            let quote: Unicode.Scalar = text.contains("'") && !text.contains("\"") ? "\"" : "'"
            let escapes = [quote: "\(quote)", "\\": "\\", "\n": "n", "\r": "r", "\t": "t"]
            let escaped = text.unicodeScalars.map { escapes[$0].map { "\\" + $0 } ?? String($0) }
            return "\(quote)\(escaped.joined())\(quote)"
        }
    }
}

extension String {
    fileprivate func matches(_ pattern: String) -> Bool {
        range(of: pattern, options: .regularExpression) != nil
    }
}
