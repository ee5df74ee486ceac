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
        let text = letters(of: scalars)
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
                let next = spelled.dropFirst(index + 1).first
                found = unknown(in: text[at...], isMarked: isMarked, before: next, scalars: scalars)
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
        var followsSpace = false
    }

    /// Those that the tokenizer keeps. Each has its own way with accents and invisible characters,
    /// so it is asked.
    private func letters(of scalars: [Unicode.Scalar]) -> [Letter] {
        let (dropped, spaced) = (encode("aa"), encode("a a"))
        var tried: [Unicode.Scalar: [Int]] = [:]
        var letters: [Letter] = []
        var followsSpace = false
        for (place, scalar) in scalars.enumerated() {
            for part in scalar.folded {
                if part.mayVanish, tried[part] == nil { tried[part] = encode("a\(part)a") }
                if tried[part] == dropped { continue }
                let isSpace = part.properties.isWhitespace || tried[part] == spaced
                if !isSpace {
                    letters.append(
                        Letter(scalar: part, source: place..<place + 1, followsSpace: followsSpace))
                }
                followsSpace = isSpace
            }
        }
        return letters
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
                for part in folded where !part.properties.isWhitespace {
                    letters.append(Letter(scalar: part, source: first..<index + 1))
                }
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

    /// Past the few letters that a normalizer may have replaced.
    private func find(_ scalar: Unicode.Scalar, in text: [Letter], from start: Int) -> Int? {
        let near = text[start...].prefix(scalar.mayVanish ? 1 : 5)
        let two = near.prefix(2).map(\.scalar)
        if scalar == "\"", two == ["`", "`"] || two == ["'", "'"] { return start + 1 }  // ALBERT
        return near.firstIndex { $0.scalar == scalar }
    }

    /// The letters of an unknown token: its own name, or else WordPiece's whole word, or else
    /// those before the next token's.
    private func unknown(
        in text: ArraySlice<Letter>, isMarked: Bool, before next: Letter?, scalars: [Unicode.Scalar]
    ) -> Range<Int> {
        let start = text.startIndex
        let name: [Unicode.Scalar?] = piece(unknownID ?? 0).unicodeScalars.flatMap(\.folded)
        if text.lazy.map(\.scalar).starts(with: name) { return start..<start + name.count }
        guard let first = text.first, isMarked || !first.followsSpace else { return start..<start }
        var end = start + 1
        while end < text.endIndex, !text[end].followsSpace {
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
}

extension Unicode.Scalar {
    /// Decomposed and in lower case.
    fileprivate var folded: [Unicode.Scalar] {
        let decomposed =
            isASCII ? String(self) : String(self).decomposedStringWithCompatibilityMapping
        return Array(decomposed.lowercased().unicodeScalars)
    }

    /// Whether some tokenizers remove it, or make a space of it.
    fileprivate var mayVanish: Bool {
        switch properties.generalCategory {
        case .nonspacingMark, .spacingMark, .enclosingMark, .control, .format, .privateUse: true
        default: self == "\u{FFFD}" || self == "▁"
        }
    }

    /// Whether BERT makes a word of it alone.
    fileprivate var standsAlone: Bool {
        let character = Character(self)
        return character.isPunctuation || (isASCII && character.isSymbol)
            || properties.isUnifiedIdeograph
    }
}
