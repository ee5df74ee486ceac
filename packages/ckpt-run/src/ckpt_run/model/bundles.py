"""The names in a bundle that every tool knows, and which of a model's files are its terms."""

import re

from manifest_common.model.layout import is_legal
from manifest_common.model.source import ModelSource

METADATA = "metadata.json"
TOKENIZER_DIR = "tokenizer"
SWIFT_DIR = "swift"
# Bounds on the Swift package, on disk and in a zip. coreml-run ships it, and holds it to them.
SWIFT_BYTES = 112_000
SWIFT_ZIPPED_BYTES = 44_000

_TERMS = r"licen[cs]es?|notices?|copying|policy|terms"
_QUALIFIERS = """
    acceptable addendum agreement and base code commercial community dataset for model models non
    of open original party prohibited research software third upstream use weights
"""
_LICENCES = "agpl apache bsd by cc clause gpl isc lesser lgpl mit mpl nc nd openrail rail sa"
_MAKERS = """
    baichuan bigcode bigscience bloom cohere deepseek ernie exaone falcon gemma glm google granite
    hunyuan internlm lfm liquid llama meta microsoft minicpm mistral nvidia olmo phi qianwen qwen
    smollm stability tencent tii tongyi yi
"""
_VERSION = r"v?\d{1,2}(?!\d)"
_WORD = "|".join([_TERMS, _VERSION, *f"{_QUALIFIERS} {_LICENCES} {_MAKERS}".split()])
_LICENCE = re.compile(rf"(({_WORD})[-_. ]*)+(txt|md|rst|pdf|html)?(\.adapter)*", re.IGNORECASE)


def is_licence(name: str) -> bool:
    """Whether a file may be published as a model's terms: each word of its name is a known one.

    `LICENSE_KEY.txt` and `NOTICES_train.csv` are not.
    """
    return is_legal(name) and _LICENCE.fullmatch(name) is not None


def licence_files(source: ModelSource) -> dict[str, bytes]:
    """By name, the licences, notices and use policies that go into a bundle."""
    paths = source.fetch(filter(is_licence, source.side_files()))
    return {path.name: path.read_bytes() for path in paths}
