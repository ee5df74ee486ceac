/// A part of a text.
public struct TextSpan: Sendable, Equatable {
    public let text: String
    public let range: Range<String.Index>
    /// In Unicode scalars, as `coreml-run predict` counts its `start` and `end`.
    public let offsets: Range<Int>
}

/// A text, by the places of its Unicode scalars.
struct PlacedText {
    private let text: String
    private let scalars: [Unicode.Scalar]
    private let indices: [String.Index]

    // Thai, Lao, Tibetan, Burmese, Khmer and the scripts of East Asia have no spaces to mark a word.
    private static let unspaced: [ClosedRange<UInt32>] = [
        0x0E00...0x109F, 0x1780...0x17FF, 0x2E80...0xD7AF, 0xF900...0xFAFF, 0x20000...0x3FFFF,
    ]

    init(_ text: String) {
        self.text = text
        scalars = Array(text.unicodeScalars)
        indices = Array(text.unicodeScalars.indices) + [text.endIndex]
    }

    /// Without the spaces at its ends, or any part of a prompt.
    func span(_ from: Int, _ to: Int) -> TextSpan {
        var start = max(from, 0)
        var end = max(to, start)
        while start < end, scalars[start].properties.isWhitespace { start += 1 }
        while start < end, scalars[end - 1].properties.isWhitespace { end -= 1 }
        let range = indices[start]..<indices[end]
        return TextSpan(
            text: String(text.unicodeScalars[range]), range: range, offsets: start..<end)
    }

    /// Widened where it would begin or end inside a word.
    func wholeWords(_ from: Int, _ to: Int) -> TextSpan {
        let offsets = span(from, to).offsets
        var (start, end) = (offsets.lowerBound, offsets.upperBound)
        while isInWord(start) { start -= 1 }
        while isInWord(end) { end += 1 }
        return span(start, end)
    }

    func isInWord(_ place: Int) -> Bool {
        guard place > 0, place < scalars.count else { return false }
        return scalars[place - 1...place].allSatisfy { scalar in
            switch scalar.properties.generalCategory {
            case .uppercaseLetter, .lowercaseLetter, .titlecaseLetter, .modifierLetter,
                .otherLetter,
                .nonspacingMark, .spacingMark, .enclosingMark, .decimalNumber, .letterNumber,
                .otherNumber:
                !Self.unspaced.contains { $0.contains(scalar.value) }
            default: false
            }
        }
    }
}
