"""Which files make up a Hugging Face model folder."""

from fnmatch import fnmatchcase
from pathlib import Path

from manifest_common.disk.files import member
from manifest_common.disk.hashing import list_files

CONFIG = "config.json"
WEIGHTS = "model.safetensors"
INDEX = "model.safetensors.index.json"

TOKENIZER_FILES = (
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "vocab.json",
    "vocab.txt",
    "merges.txt",
    "tokenizer.model",
    "spiece.model",
    "spm.model",
    "sentencepiece.bpe.model",
    "chat_template.jinja",
    "chat_template.json",
    "additional_chat_templates/*.jinja",
)
PROCESSOR_FILES = (
    "preprocessor_config.json",
    "processor_config.json",
    "video_preprocessor_config.json",
)
# All that travels with the weights. The numbered folders are sentence-transformers' modules.
SIDE_FILES = (
    CONFIG,
    "generation_config.json",
    *TOKENIZER_FILES,
    *PROCESSOR_FILES,
    "modules.json",
    "sentence_bert_config.json",
    "config_sentence_transformers.json",
    "[0-9]_*/config.json",
    "[0-9]_*/model.safetensors",
    "LICENSE*",
    "NOTICE*",
)


def matching_files(folder: Path, patterns: tuple[str, ...]) -> list[str]:
    """The sorted relative names of the files of `folder` that match, none leading out of it."""
    names = {path.relative_to(folder).as_posix() for p in patterns for path in folder.glob(p)}
    return sorted(n for n in names if not n.startswith(".") and member(folder, n).is_file())


def is_checkpoint_folder(folder: Path) -> bool:
    """Whether a folder holds weights and nothing that the tools would not write again."""
    names = list_files(folder)
    weights = [n for n in names if "/" not in n and n.endswith((".safetensors", ".index.json"))]
    return bool(weights) and all(
        name in weights or any(fnmatchcase(name, pattern) for pattern in SIDE_FILES)
        for name in names
    )
