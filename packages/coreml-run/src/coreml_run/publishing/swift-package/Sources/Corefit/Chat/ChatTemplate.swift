import Foundation
import Jinja

/// The model's chat template, given what transformers gives it.
struct ChatTemplate {
    private let template: Template
    private let constants: [String: Value]

    init(folder: URL, tools: [JSONValue]) throws {
        let config = try JSONValue(
            contentsOf: folder.appendingPathComponent("tokenizer_config.json"))
        let names = tools.isEmpty ? ["default"] : ["tool_use", "default"]
        guard
            let source = names.compactMap({ Self.source(named: $0, in: folder, config: config) })
                .first
        else { throw CorefitError.invalid("\(folder.path) has no chat template") }
        let plain = try PlainTemplate(source)
        template = try Template(plain.source)

        var constants: [String: Value] = [
            "tools": tools.isEmpty ? .null : JSONValue.array(tools).forTemplate,
            "documents": .null,
            PlainTemplate.textsVariable: .array(plain.texts.map { .string($0) }),
            PlainTemplate.stringFilter: .function { arguments, _, _ in
                .string(Self.toString(arguments.first))
            },
            "tojson": .function { arguments, named, _ in .string(Self.toJSON(arguments, named)) },
        ]
        for member in config.members ?? [] where member.key.hasSuffix("_token") {
            let text = member.value.string ?? member.value["content"].string
            constants[member.key] = text.map { .string($0) }
        }
        self.constants = constants
    }

    func render(_ variables: [String: JSONValue]) throws -> String {
        try template.render(
            variables.mapValues(\.forTemplate).merging(constants) { given, _ in given })
    }

    private static func source(named name: String, in folder: URL, config: JSONValue) -> String? {
        let file =
            name == "default" ? "chat_template.jinja" : "additional_chat_templates/\(name).jinja"
        var stored = config["chat_template"]
        if let text = try? String(contentsOf: folder.appendingPathComponent(file), encoding: .utf8)
        {
            stored = [["name": .string(name), "template": .string(text)]]
        } else if stored == .null {
            let processor = try? JSONValue(
                contentsOf: folder.appendingPathComponent("chat_template.json"))
            stored = processor?["chat_template"] ?? .null
        }
        let listed = stored.array?.first { $0["name"].string == name }?["template"]
        return listed?.string ?? (name == "default" ? stored.string : nil)
    }

    /// The library prints `true`, and a dictionary's texts without their quotes.
    static func toString(_ value: Value?) -> String {
        switch value {
        case .string(let text): text
        case .undefined, .null, nil: ""  // the library's `a if b` gives null
        case let other?: PlainTemplate.spell(JSONValue(fromTemplate: other))
        }
    }

    /// The library's own filter sorts the keys and leaves out the spaces, which changes the prompt.
    static func toJSON(_ arguments: [Value], _ named: [String: Value]) -> String {
        let options = named.mapValues { JSONValue(fromTemplate: $0) }
        var style = JSONStyle(
            sortsKeys: options["sort_keys"] == true, asciiOnly: options["ensure_ascii"] == true)
        if let indent = options["indent"], indent != .null {
            style.indent = indent.string ?? String(repeating: " ", count: max(indent.int ?? 0, 0))
            style.comma = ","
        }
        if let marks = options["separators"]?.array?.compactMap(\.string), marks.count == 2 {
            style.comma = marks[0]
            style.colon = marks[1]
        }
        return style.spell(JSONValue(fromTemplate: arguments.first ?? .null))
    }
}

extension JSONValue {
    var forTemplate: Jinja.Value {
        switch self {
        case .null: return .null
        case .bool(let flag): return .boolean(flag)
        case .int(let number): return .int(number)
        case .double(let number): return .double(number)
        case .string(let text): return .string(text)
        case .array(let items): return .array(items.map(\.forTemplate))
        case .object(let members):
            var fields = OrderedDictionary<ObjectKey, Jinja.Value>()
            for member in members { fields[.string(member.key)] = member.value.forTemplate }
            return .object(fields)
        }
    }

    init(fromTemplate value: Jinja.Value) {
        switch value {
        case .boolean(let flag): self = .bool(flag)
        case .int(let number): self = .int(number)
        case .double(let number): self = .double(number)
        case .string(let text): self = .string(text)
        case .array(let items): self = .array(items.map { JSONValue(fromTemplate: $0) })
        case .object(let fields):
            self = .object(
                fields.map { Member($0.key.stringValue, JSONValue(fromTemplate: $0.value)) })
        default: self = .null
        }
    }
}
