// The part of swift-transformers' Tokenizers that the package uses, over Python's `tokenizers`.

import Hub
import Python

public protocol Tokenizer: Sendable {
    var unknownTokenId: Int? { get }
    func tokenize(text: String) -> [String]
    func decode(tokens: [Int], skipSpecialTokens: Bool) -> String
    func convertTokenToId(_ token: String) -> Int?
    func convertIdToToken(_ id: Int) -> String?
}

public enum AutoTokenizer {
    public static func from(tokenizerConfig: Config, tokenizerData: Config) throws -> any Tokenizer
    {
        let path = tokenizerData["path"].string()!
        let pieces: [Int: String] = try python("vocabulary", path)
        let ids = Dictionary(uniqueKeysWithValues: pieces.map { (Array($1.utf8), $0) })
        let unknown = tokenizerConfig["unk_token"].string().flatMap { ids[Array($0.utf8)] }
        return PythonTokenizer(
            path: path, pieces: pieces, ids: ids,
            unknownTokenId: unknown ?? tokenizerData["model"]["unk_id"].integer())
    }
}

private struct PythonTokenizer: Tokenizer {
    let path: String
    let pieces: [Int: String]
    let ids: [[UInt8]: Int]
    let unknownTokenId: Int?

    func tokenize(text: String) -> [String] { try! python("tokenize", path, text) }
    func convertTokenToId(_ token: String) -> Int? { ids[Array(token.utf8)] ?? unknownTokenId }
    func convertIdToToken(_ id: Int) -> String? { pieces[id] }

    func decode(tokens: [Int], skipSpecialTokens: Bool) -> String {
        // As the library does, it loses the byte tokens at the end.
        let kept = tokens.reversed().drop { pieces[$0]?.hasPrefix("<0x") == true }.reversed()
        return try! python("decode", path, Array(kept), skipSpecialTokens)
    }
}
