/// Reads the calls between a pair of marks, in the format that `metadata.json` names.
struct CallReader {
    typealias Call = (name: String, arguments: JSONValue)

    let format: String
    let tools: [JSONValue]

    /// None, if any is broken. Without marks, an object with just a name is data.
    func calls(in section: String, isMarked: Bool) -> [Call] {
        let dialects: [String: ValueReader.Dialect] = ["gemma": .gemma, "python": .python]
        var reader = ValueReader(section, dialect: dialects[format] ?? .json)
        let found: [Call]? =
            switch format {
            case "json": objects(&reader, isMarked: isMarked)
            case "named": named(&reader)
            case "xml": tagged(&reader)
            case "gemma": gemma(&reader)
            case "python": python(&reader)
            default: nil
            }
        guard let found, found.allSatisfy({ $0.arguments.members != nil }) else { return [] }
        return found
    }

    /// `{"name": "f", "arguments": {"a": 1}}`, in a list or one after another.
    private func objects(_ reader: inout ValueReader, isMarked: Bool) -> [Call]? {
        let keys: Set = [
            "name", "tool_name", "arguments", "parameters", "id", "tool_call_id", "type",
        ]
        var calls: [Call] = []
        while reader.text(before: "{", taking: false) != nil {
            guard let value = reader.value() else { return nil }
            for item in value["tool_calls"].array ?? [value] {
                let call = item["function"].members == nil ? item : item["function"]
                guard let members = call.members, keys.isSuperset(of: members.map(\.key)),
                    let name = call["name"].string ?? call["tool_name"].string
                else { return nil }
                let given = members.first { $0.key == "arguments" || $0.key == "parameters" }?.value
                let arguments = given ?? (isMarked || call != item ? [:] : .null)
                calls.append(
                    (name, arguments.string.flatMap { ValueReader.whole($0) } ?? arguments))
            }
        }
        return calls
    }

    /// `f[ARGS]{"a": 1}`, with any tags around it.
    private func named(_ reader: inout ValueReader) -> [Call]? {
        var calls: [Call] = []
        while !reader.isAtEnd() {
            if reader.take("<") {
                _ = reader.text(before: ">")
            } else if let name = reader.word() {
                guard reader.text(before: "{", taking: false) != nil, let arguments = reader.value()
                else { return nil }
                calls.append((name, arguments))
            } else {
                reader.skipByte()
            }
        }
        return calls
    }

    /// `<function=f><parameter=a>1</parameter></function>`. Only the tool tells text from a number.
    private func tagged(_ reader: inout ValueReader) -> [Call]? {
        var calls: [Call] = []
        while reader.text(before: "<function=") != nil {
            guard let name = reader.word(), reader.take(">") else { return nil }
            let tool = tools.first { $0["function"]["name"].string == name } ?? .null
            var members: [JSONValue.Member] = []
            while !reader.take("</function>") {
                guard reader.take("<parameter="), let key = reader.text(before: ">"),
                    var scalars = reader.text(before: "</parameter>")?.unicodeScalars
                else { return nil }
                if scalars.first == "\n" { scalars.removeFirst() }
                if scalars.last == "\n" { scalars.removeLast() }
                let text = String(scalars)
                let isText = tool["function"]["parameters"]["properties"][key]["type"] == "string"
                let value = ValueReader.constant(text, python: true) ?? ValueReader.whole(text)
                members.append(.init(key, isText ? .string(text) : value ?? .string(text)))
            }
            calls.append((name, .object(members)))
        }
        return calls
    }

    /// `call:f{a:1}`
    private func gemma(_ reader: inout ValueReader) -> [Call]? {
        guard reader.take("call:"), let name = reader.word(), let arguments = reader.value(),
            reader.isAtEnd()
        else { return nil }
        return [(name, arguments)]
    }

    /// `[f(a=1), g()]`, or such calls on lines of their own. Nothing is evaluated.
    private func python(_ reader: inout ValueReader) -> [Call]? {
        func call(_ reader: inout ValueReader) -> Call? {
            guard let name = reader.word(), reader.take("(") else { return nil }
            let members: [JSONValue.Member]? = reader.list(upTo: ")") { reader in
                guard let key = reader.word(), reader.take("="), let value = reader.value() else {
                    return nil
                }
                return .init(key, value)
            }
            return members.map { (name, .object($0)) }
        }

        if reader.take("[") {
            let calls = reader.list(upTo: "]", call)
            return reader.isAtEnd() ? calls : nil
        }
        var calls: [Call] = []
        while !reader.isAtEnd() {
            guard let next = call(&reader) else { return nil }
            calls.append(next)
        }
        return calls
    }
}
