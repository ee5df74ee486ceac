"""Holds the Swift in a page to the examples that `tools/nox -s swift` compiles."""

import re
from pathlib import Path

EXAMPLES = (Path(__file__).parent / "Sources/drive/Examples.swift").read_text()


def compiled_examples(page):
    """How many Swift blocks a page has. Each of their paragraphs must be among the examples."""
    blocks = re.findall(r"(?ms)^```swift\n(.*?)^```", page)
    for paragraph in (part for block in blocks for part in block.split("\n\n")):
        assert " ".join(paragraph.split()) in " ".join(EXAMPLES.split())
    return len(blocks)
