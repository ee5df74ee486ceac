/// What a language model's `metadata.json` says.
struct ChatFacts: Decodable {
    struct ThoughtMarks: Decodable {
        let start: String
        let end: String
    }

    struct CallMarks: Decodable {
        let format: String
        let start: String
        /// If empty, calls run to the next `start`.
        let end: String
        /// Whether a whole reply may be calls without marks.
        let bare: Bool
        /// Whether the template writes a message's calls. If not, they must stay in its text.
        let asFields: Bool
    }

    struct Template: Decodable {
        let takesTools: Bool
        let thinkingSwitch: Bool
        let contentParts: Bool
        /// The text that ends a turn, where no token does.
        let closing: String
        let thought: ThoughtMarks?
        let calls: CallMarks?
        /// The special tokens that a reply must keep to be read.
        let markTokenIds: [Int]
    }

    let interface: String
    let sequenceLength: Int
    let maxQueryLength: Int
    let ropeSwitchLength: Int?
    let stateNames: [String]
    let logitsWidth: Int
    let vocabSize: Int
    let eosTokenIds: [Int]
    /// The special tokens before and after a text that no template frames.
    let specialTokens: [[Int]]
    let chat: Template?
}
