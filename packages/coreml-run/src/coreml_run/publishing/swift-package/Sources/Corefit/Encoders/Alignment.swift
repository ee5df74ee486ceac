import Foundation

/// A token, and its place in a text's Unicode scalars.
struct Token {
    let id: Int
    var start: Int
    var end: Int
}

extension TextTokenizer {
    /// swift-transformers gives no offsets. So the tokens are spelled out again, and followed
    /// through the text, with both in a form that no normalizer changes.
    /// A token of spaces alone has an empty place.
    func tokens(_ ids: [Int], in scalars: [Unicode.Scalar]) -> [Token] {
        let text = scalars.enumerated().flatMap { place, scalar in
            scalar.folded.map { Letter(scalar: $0, source: place..<place + 1) }
        }
        let spelled = letters(of: ids)
        var places = [Range<Int>?](repeating: nil, count: ids.count)
        var at = 0
        for (index, letter) in spelled.enumerated() {
            let found: Range<Int>
            if let scalar = letter.scalar {
                guard let match = find(scalar, in: text, from: at) else { continue }
                found = match..<match + 1
            } else {
                // An unknown word follows the mark of its space. Without one, it is a tab, say.
                let isMarked = spelling != .plain || index == 0 || spelled[index - 1].scalar == "▁"
                if !isMarked, Self.hasSpace(before: at, in: text) { continue }
                let next = index + 1 < spelled.count ? spelled[index + 1] : nil
                found = unknown(in: text, from: at, before: next, scalars: scalars)
                if found.isEmpty { continue }
            }
            at = found.upperBound
            let (start, end) = (
                text[found.lowerBound].source.lowerBound, text[at - 1].source.upperBound
            )
            for token in letter.source {
                places[token] = (places[token]?.lowerBound ?? start)..<end
            }
        }
        // A space that the tokenizer itself puts before a word has the place of its first character.
        for index in ids.indices.dropLast() where piece(ids[index]) == "▁" {
            if let start = places[index + 1]?.lowerBound, start == 0 || spacesEachWord {
                places[index] = start..<start + 1
            }
        }
        var end = 0
        return zip(ids, places).map { id, place in
            end = place?.upperBound ?? end
            return Token(id: id, start: place?.lowerBound ?? end, end: end)
        }
    }

    /// `source` is the scalar of the text, or the tokens, that it comes from. An unknown token
    /// has no `scalar`.
    private struct Letter {
        let scalar: Unicode.Scalar?
        let source: Range<Int>
    }

    private func letters(of ids: [Int]) -> [Letter] {
        var letters: [Letter] = []
        var held: [UInt8] = []  // the bytes of one character may lie in several tokens
        var first = 0
        for (index, id) in ids.enumerated() {
            if id == unknownID {
                letters.append(Letter(scalar: nil, source: index..<index + 1))
                continue
            }
            for byte in bytes(of: id) {
                if !UTF8.isContinuation(byte) { (held, first) = ([], index) }
                held.append(byte)
                guard held.count == max((~held[0]).leadingZeroBitCount, 1) else { continue }
                let folded = String(decoding: held, as: UTF8.self).unicodeScalars.flatMap(\.folded)
                letters += folded.map { Letter(scalar: $0, source: first..<index + 1) }
            }
        }
        return letters
    }

    private func bytes(of id: Int) -> [UInt8] {
        let piece = piece(id)
        if addedIDs.contains(id) { return Array(piece.utf8) }
        switch spelling {
        case .byteLevel: return piece.unicodeScalars.compactMap { Self.byteOfLetter[$0.value] }
        case .wordPiece:
            return Array(piece.utf8.dropFirst(piece.utf8.starts(with: "##".utf8) ? 2 : 0))
        case .plain: return fallbackByte(id).map { [$0] } ?? Array(piece.utf8)
        }
    }

    /// A byte-level vocabulary writes a visible byte as itself, and numbers the others from 256.
    private static let byteOfLetter: [UInt32: UInt8] = {
        var table: [UInt32: UInt8] = [:]
        var next: UInt32 = 256
        for byte in UInt8.min ... .max {
            let visible = (33...126).contains(byte) || (byte > 160 && byte != 173)
            table[visible ? UInt32(byte) : next] = byte
            if !visible { next += 1 }
        }
        return table
    }()

    /// Past what a normalizer removed. It seldom removes or replaces an ordinary letter.
    private func find(_ scalar: Unicode.Scalar, in text: [Letter], from start: Int) -> Int? {
        var others = 0
        for at in start..<text.count {
            if text[at].scalar == scalar { return at }
            if text[at].scalar?.isRemovable == true { continue }
            others += 1
            if scalar.isRemovable || scalar == "▁" || others > 4 { break }
        }
        return nil
    }

    /// The letters of an unknown token: its own name, or else WordPiece's whole word, or else
    /// those before the next token's.
    private func unknown(
        in text: [Letter], from position: Int, before next: Letter?, scalars: [Unicode.Scalar]
    ) -> Range<Int> {
        let name: [Unicode.Scalar?] = piece(unknownID ?? 0).unicodeScalars.flatMap(\.folded)
        if text[position...].lazy.map(\.scalar).starts(with: name) {
            return position..<position + name.count
        }
        guard
            let start = text[position...].firstIndex(where: {
                spelling != .wordPiece || $0.scalar?.isRemovable == false
            })
        else { return position..<position }
        var end = start + 1
        while end < text.count, !Self.hasSpace(before: end, in: text) {
            let (last, this) = (text[end - 1].source.lowerBound, text[end].source.lowerBound)
            if spelling == .wordPiece {
                if this > last, scalars[last].standsAlone || scalars[this].standsAlone { break }
            } else if let next, next.scalar == nil || next.scalar == text[end].scalar {
                break
            }
            end += 1
        }
        return start..<end
    }

    private static func hasSpace(before index: Int, in text: [Letter]) -> Bool {
        index > 0 && index < text.count
            && text[index].source.lowerBound > text[index - 1].source.upperBound
    }
}

extension Unicode.Scalar {
    /// Decomposed and in lower case. A space leaves nothing.
    fileprivate var folded: [Unicode.Scalar] {
        let decomposed =
            isASCII ? String(self) : String(self).decomposedStringWithCompatibilityMapping
        return decomposed.lowercased().unicodeScalars.filter { !$0.properties.isWhitespace }
    }

    /// An accent or an invisible character, which many normalizers remove.
    fileprivate var isRemovable: Bool {
        switch properties.generalCategory {
        case .nonspacingMark, .spacingMark, .enclosingMark, .control, .format, .privateUse: true
        default: self == "\u{FFFD}"
        }
    }

    /// Whether BERT makes a word of it alone.
    fileprivate var standsAlone: Bool {
        let character = Character(self)
        return character.isPunctuation || (isASCII && character.isSymbol)
            || properties.isUnifiedIdeograph
    }
}
