"""Have transformers build a tokenizer that comes without a `tokenizer.json`."""

from typing import Any

from manifest_common import ToolError
from manifest_common.disk.files import refuse_lfs_pointer
from manifest_common.errors import require_extra
from manifest_common.model.source import ModelSource

SENTENCEPIECE_FILES = (
    "tokenizer.model", "spiece.model", "spm.model", "sentencepiece.bpe.model",
    "sentencepiece.model",
)  # fmt: skip
_REMEDY = "put the model's tokenizer.json into its folder"


def convert_tokenizer(source: ModelSource) -> Any:
    """A `tokenizers.Tokenizer`."""
    purpose = f"converting the tokenizer of {source.name}, which has no tokenizer.json,"
    pieces = source.side_files(SENTENCEPIECE_FILES)
    require_extra("ckpt-run", "run", purpose, "transformers")
    if pieces:
        require_extra("ckpt-run", "run", purpose, "sentencepiece")
        _require_sentencepiece_model(source, pieces[0])
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(
        source.folder, trust_remote_code=False, local_files_only=True
    )
    name = type(tokenizer).__name__
    if not hasattr(tokenizer, "backend_tokenizer"):
        raise ToolError(f"{source.name}: transformers cannot convert {name}; {_REMEDY}")
    # A class that looks for a file of another name makes do with its special tokens.
    if not source.side_files(tuple(tokenizer.vocab_files_names.values())):
        raise ToolError(f"{source.name} lacks the vocabulary file of {name}; {_REMEDY}")
    return tokenizer.backend_tokenizer


def _require_sentencepiece_model(source: ModelSource, name: str) -> None:
    """transformers takes any file that fails for tiktoken's, and asks for that library."""
    from sentencepiece import SentencePieceProcessor

    path = source.folder / name
    data = path.read_bytes()
    refuse_lfs_pointer(data, path)
    try:
        SentencePieceProcessor().LoadFromSerializedProto(data)
    except RuntimeError:
        raise ToolError(
            f"{path} is a damaged SentencePiece file, or one of tiktoken's; {_REMEDY}"
        ) from None
