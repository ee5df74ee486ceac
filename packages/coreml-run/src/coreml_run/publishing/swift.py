"""What the Swift in every bundle's card has in common."""

LIBRARY = "[swift-transformers](https://github.com/huggingface/swift-transformers) 1.3.3"
# The library picks its algorithm by the class's name, and knows few names.
TOKENIZER_CLASSES = {
    "BPE": "PreTrainedTokenizer",
    "Unigram": "XLMRobertaTokenizer",
    "WordPiece": "BertTokenizer",
}
SYSTEMS = {"iOS17": "iOS 17 or macOS 14", "iOS18": "iOS 18 or macOS 15"}


def literal(text: str) -> str:
    """A string in which nothing is interpolated. On one line, it cannot close a Markdown block."""
    text = text.replace("\\", "\\\\").replace('"', '\\"')
    return '"' + "".join(c if c.isprintable() else f"\\u{{{ord(c):X}}}" for c in text) + '"'
