import Foundation

/// Parts a reply into its thought, its tool calls and its text, also while it is being written.
struct ReplyReader {
    struct Parts {
        var text = ""
        var thought = ""
        var calls: [CallReader.Call] = []
        var unreadCalls = 0
        /// All that follows the thought, as it was written.
        var pastThought = ""
    }

    let marks: ChatFacts.Template?
    let tools: [JSONValue]

    /// The mark of a thought that the prompt has opened. Read the reply with this before it.
    func opening(after prompt: String) -> String {
        guard let start = marks?.thought?.start, prompt.trimmedEnd.hasSuffix(start) else {
            return ""
        }
        return start
    }

    /// Until it is finished, only what is certain: more of the reply can only add to that.
    func read(_ reply: String, finished: Bool) -> Parts {
        var parts = Parts(pastThought: reply)
        if let marks = marks?.thought {
            let visible = reply.trimmedStart
            if let (before, inside) = visible.parted(at: marks.start), before.isEmpty {
                let open = finished ? inside : inside.withoutBeginning(of: marks.end)
                let (thought, rest) = inside.parted(at: marks.end) ?? (open, "")
                parts.thought = thought.trimmedStart.trimmedEnd
                parts.pastThought = rest.trimmedStart
            } else if !finished, marks.start.utf8.starts(with: visible.utf8) {
                return Parts()
            }
        }
        guard let marks = marks?.calls else {
            parts.text = parts.pastThought
            return parts
        }
        let reader = CallReader(format: marks.format, tools: tools)
        let opensBare: Character = marks.format == "python" ? "[" : "{"
        if marks.bare, !tools.isEmpty, parts.pastThought.trimmedStart.first == opensBare {
            if finished, ["}", "]"].contains(parts.pastThought.trimmedEnd.last) {
                parts.calls = reader.calls(in: parts.pastThought, isMarked: false)
            }
            if !finished || !parts.calls.isEmpty { return parts }
        }
        readMarked(into: &parts, marks: marks, reader: reader, finished: finished)
        return parts
    }

    private func readMarked(
        into parts: inout Parts, marks: ChatFacts.CallMarks, reader: CallReader, finished: Bool
    ) {
        var texts: [String] = []
        var text = ""
        var rest = parts.pastThought
        while let (before, after) = rest.parted(at: marks.start) {
            text += before
            let closed = after.parted(at: marks.end.isEmpty ? marks.start : marks.end)
            var body = closed?.before ?? after
            rest = closed.map { (marks.end.isEmpty ? marks.start : "") + $0.after } ?? ""
            if closed == nil, !finished { break }
            if marks.end.isEmpty, marks.format != "python",
                let last = body.range(of: #"\}(\s*\])?(?=[^{}]*\z)"#, options: .regularExpression)
            {
                rest = body[last.upperBound...] + rest  // words may follow a call
                body = String(body[..<last.upperBound])
            }
            let calls = reader.calls(in: body, isMarked: true)
            if calls.isEmpty {
                parts.unreadCalls += 1
                text += marks.start + body + (closed == nil ? "" : marks.end)
            } else {
                parts.calls += calls
                texts.append(text.trimmedEnd)
                (text, rest) = ("", rest.trimmedStart)
            }
        }
        // A call may follow, and takes the space before it.
        texts.append(
            finished ? text + rest : (text + rest.withoutBeginning(of: marks.start)).trimmedEnd)
        parts.text = texts.filter { !$0.isEmpty }.joined(separator: "\n")
    }
}

// By scalars, since a mark and an accent after it make one `Character`.
extension String {
    var trimmedStart: String { String(unicodeScalars.drop(while: \.properties.isWhitespace)) }

    var trimmedEnd: String {
        let spaces = unicodeScalars.reversed().prefix(while: \.properties.isWhitespace)
        return String(unicodeScalars.dropLast(spaces.count))
    }

    /// Around the first `mark`. An empty one is never found.
    func parted(at mark: String) -> (before: String, after: String)? {
        guard let first = mark.utf8.first,
            let start = utf8.indices.first(where: {
                utf8[$0] == first && utf8[$0...].starts(with: mark.utf8)
            })
        else { return nil }
        let end = utf8.index(start, offsetBy: mark.utf8.count)
        return (String(unicodeScalars[..<start]), String(unicodeScalars[end...]))
    }

    /// Without an end that may be the beginning of `mark`.
    func withoutBeginning(of mark: String) -> String {
        var end = unicodeScalars.suffix(mark.unicodeScalars.count)
        while !mark.unicodeScalars.starts(with: end) { end = end.dropFirst() }
        return String(unicodeScalars[..<end.startIndex])
    }
}
