import Foundation
import Hub
import Tokenizers

/// A bundle's `tokenizer.json`, run by swift-transformers.
struct TextTokenizer: ChatTokenizer {
    /// How the vocabulary writes its pieces.
    enum Spelling {
        case wordPiece, byteLevel, plain
    }

    let spelling: Spelling
    /// Whether the text's own spaces are dropped, and a new one put before each word.
    let spacesEachWord: Bool
    let specialIDs: Set<Int>
    let addedIDs: Set<Int>
    var unknownID: Int? { library.unknownTokenId }
    private let spacesFirstWord: Bool
    private let library: any Tokenizer

    init(folder: URL) async throws {
        var data = try await LanguageModelConfigurationFromHub(modelFolder: folder).tokenizerData
        let model = data["model"]
        // The library picks its algorithm by a class's name, and knows few of the models' own.
        let classes = ["WordPiece": "BertTokenizer", "Unigram": "XLMRobertaTokenizer"]
        let algorithm = model["type"].string() ?? ""
        let settings: Config = [
            "tokenizer_class": Config(classes[algorithm] ?? "PreTrainedTokenizer"),
            "unk_token": model["unk_token"],
            "fuse_unk": model["fuse_unk"],
            // The file's own steps do these, where they are wanted.
            "do_lower_case": false,
            "handle_chinese_chars": false,
            "clean_up_tokenization_spaces": false,
        ]
        // The library's Metaspace always splits, so it is given a mark that no text has. It then
        // cannot tell if a text needs a space before it, and `encode` does that.
        let step = data["pre_tokenizer"]
        spacesFirstWord =
            step["prepend_scheme"].string() == "first" && step["split"].boolean() == false
        if spacesFirstWord {
            var parts = data.dictionary(or: [:])
            parts["pre_tokenizer"] = [
                "type": "Metaspace", "prepend_scheme": "never", "str_rep": step["replacement"],
                "replacement": "\u{10FFFD}",
            ]
            data = Config(parts)
        }
        library = try AutoTokenizer.from(tokenizerConfig: settings, tokenizerData: data)

        let added = data["added_tokens"].array() ?? []
        addedIDs = Set(added.compactMap { $0["id"].integer() })
        specialIDs = Set(
            added.filter { $0["special"].boolean() == true }.compactMap { $0["id"].integer() })
        let steps = data["pre_tokenizer"]["pretokenizers"].array() ?? [data["pre_tokenizer"]]
        let kinds = steps.compactMap { $0["type"].string() }
        spacesEachWord = kinds.contains("WhitespaceSplit")
        if algorithm == "WordPiece" {
            spelling = .wordPiece
        } else {
            spelling = kinds.contains("ByteLevel") ? .byteLevel : .plain
        }
    }

    /// Without special tokens around it. The library's own `encode` crashes on a byte that the
    /// vocabulary lacks, which Python drops.
    func encode(_ text: String) -> [Int] {
        guard let first = text.unicodeScalars.first else { return [] }
        let needsSpace =
            spacesFirstWord && first != " " && first != "▁"
            && !addedIDs.contains { text.utf8.starts(with: piece($0).utf8) }
        let pieces = library.tokenize(text: needsSpace ? "▁" + text : text)
        return pieces.compactMap { library.convertTokenToId($0) }
    }

    func decode(_ ids: [Int]) -> String {
        // The library drops the byte tokens at the end of a text.
        let closing = ids.reversed().prefix { fallbackByte($0) != nil }
        let whole = Array(ids.dropLast(closing.count))
        let text = whole.isEmpty ? "" : library.decode(tokens: whole, skipSpecialTokens: false)
        return text + String(decoding: closing.reversed().compactMap(fallbackByte), as: UTF8.self)
    }

    func piece(_ id: Int) -> String { library.convertIdToToken(id) ?? "" }

    /// The byte of a piece such as `<0xF0>`.
    func fallbackByte(_ id: Int) -> UInt8? {
        let piece = piece(id)
        guard piece.count == 6, piece.hasPrefix("<0x"), piece.hasSuffix(">") else { return nil }
        return UInt8(piece.dropFirst(3).dropLast(), radix: 16)
    }
}
