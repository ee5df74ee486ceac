"""Load a model's tokenizer from its own files.

`AutoTokenizer` rebuilds some tokenizers from a class and gets other ids than the model was trained
on, so `tokenizer.json` is loaded directly.
"""

import functools
import json
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray
from tokenizers import AddedToken, Tokenizer, processors
from tokenizers.implementations.bert_wordpiece import BertWordPieceTokenizer
from tokenizers.implementations.byte_level_bpe import ByteLevelBPETokenizer

from manifest_common import ToolError
from manifest_common.disk.files import absolute, member, refuse_lfs_pointer
from manifest_common.disk.hashing import hash_file, tree_digest
from manifest_common.manifest import Input
from manifest_common.model import facts
from manifest_common.model.fingerprint import tokenizer_fingerprint
from manifest_common.model.layout import TOKENIZER_FILES
from manifest_common.model.source import ModelSource

_VOCABULARIES = ("vocab.txt", "vocab.json", *(n for n in TOKENIZER_FILES if n.endswith(".model")))
_WORDPIECE = ("bert", "distilbert", "electra", "mobilebert", "squeezebert", "convbert")
_BYTE_LEVEL = ("gpt2", "roberta", "bart", "longformer")


class NoTokenizer(ToolError):
    """The folder holds no vocabulary of any kind."""


@dataclass(frozen=True)
class SpecialIds:
    bos: int | None
    eos: tuple[int, ...]
    pad: int | None


@dataclass(frozen=True)
class Frame:
    """The special tokens that a tokenizer puts around one text, or around and between two."""

    specials: tuple[list[int], ...]
    special_types: tuple[list[int], ...]
    text_types: tuple[int, ...]

    @property
    def size(self) -> int:
        return sum(map(len, self.specials))


class ModelTokenizer:
    def __init__(self, source: ModelSource) -> None:
        self.source = source
        self.model_config = source.read_json("config.json") or {}
        self._text_config = facts.text_config(self.model_config)
        self.config = {
            **(self.source.read_json("special_tokens_map.json") or {}),
            **{
                k: v
                for k, v in (self.source.read_json("tokenizer_config.json") or {}).items()
                if v is not None
            },
        }
        self.named_tokens = {
            name: token
            for name, value in self.config.items()
            if name.endswith("_token")
            and isinstance(token := value.get("content") if isinstance(value, dict) else value, str)
        }
        self.backend = self._load()
        self._stored_padding = self.backend.padding or {}
        # Some files pad and truncate by themselves.
        self.backend.no_padding()
        self.backend.no_truncation()
        self.vocab_size: int = max(self.backend.get_vocab().values(), default=-1) + 1
        self.single, self.pair = self._frame(1), self._frame(2)

    def _load(self) -> Tokenizer:
        source = self.source
        if source.file and source.file.suffix == ".json" and source.file.name != "tokenizer.json":
            raise ToolError(
                f"{source.file}: give the model's folder, or a file named tokenizer.json"
            )
        path = member(source.folder, "tokenizer.json")
        try:
            if not path.is_file():
                return self._from_vocabulary()
            data = path.read_bytes()
            refuse_lfs_pointer(data, path)
            loaded: Tokenizer = Tokenizer.from_str(data.decode(json.detect_encoding(data)))
            return loaded
        except (ToolError, OSError):
            raise
        except Exception as error:  # tokenizers raises the base class
            raise ToolError(f"cannot load the tokenizer of {source.name}: {error}") from error

    def _from_vocabulary(self) -> Tokenizer:
        """Older models ship a vocabulary alone, and leave the rules to the class they name."""
        named = str(self.config.get("tokenizer_class") or self.model_config.get("model_type") or "")
        family = named.lower().removesuffix("fast").removesuffix("tokenizer")
        words, pieces, merges = (
            member(self.source.folder, n) for n in ("vocab.txt", "vocab.json", "merges.txt")
        )
        built: Any
        if words.is_file() and family in ("", *_WORDPIECE):
            built = BertWordPieceTokenizer(
                str(words),
                lowercase=self.config.get("do_lower_case", True),
                strip_accents=self.config.get("strip_accents"),
                handle_chinese_chars=self.config.get("tokenize_chinese_chars", True),
            )
        elif pieces.is_file() and merges.is_file() and family in _BYTE_LEVEL:
            spaced = bool(self.config.get("add_prefix_space"))
            built = ByteLevelBPETokenizer(str(pieces), str(merges), spaced)
            usual = ("<|endoftext|>", "<s>", "</s>", "<pad>", "<unk>", "<mask>")
            built.add_special_tokens([t for t in usual if built.token_to_id(t) is not None])
            if family != "gpt2":
                end, start = ((token, built.token_to_id(token)) for token in ("</s>", "<s>"))
                built.post_processor = processors.RobertaProcessing(end, start)
            elif self.config.get("add_bos_token"):
                bos = self.named_tokens.get("bos_token", "<|endoftext|>")
                built.post_processor = processors.TemplateProcessing(
                    [bos, "$A"], [bos, "$A", bos, "$B"], [(bos, built.token_to_id(bos))]
                )
        elif any(member(self.source.folder, name).is_file() for name in _VOCABULARIES):
            from transformers import AutoTokenizer

            built = AutoTokenizer.from_pretrained(
                self.source.folder, trust_remote_code=False, local_files_only=True
            ).backend_tokenizer
        else:
            raise NoTokenizer(
                f"{self.source.name} has no tokenizer.json; "
                "copy the model's tokenizer files into its folder"
            )
        backend: Tokenizer = Tokenizer.from_str(built.to_str())
        _add_extra_tokens(backend, self.source, self.config)
        return backend

    def _frame(self, texts: int) -> Frame:
        """Learn the frame from the tokenizer itself, so that it can be put back after a cut."""
        bare = [self.backend.encode("", add_special_tokens=False) for _ in range(texts)]
        for segment, encoding in enumerate(bare):
            # Each text is one stand-in token, with an id that no special token can have.
            encoding.pad(1, pad_id=self.vocab_size, pad_type_id=segment)
        framed = self.backend.post_process(bare[0], bare[1] if texts == 2 else None)
        cuts = [at for at, token in enumerate(framed.ids) if token == self.vocab_size]
        spans = [slice(a + 1, b) for a, b in zip([-1, *cuts], [*cuts, len(framed)], strict=True)]
        return Frame(
            tuple(framed.ids[span] for span in spans),
            tuple(framed.type_ids[span] for span in spans),
            tuple(framed.type_ids[at] for at in cuts),
        )

    def token_id(self, name: str) -> int | None:
        """The id of the `bos`, `eos`, `pad`... token, from whichever file names it."""
        if token := self.named_tokens.get(f"{name}_token"):
            found: int | None = self.backend.token_to_id(token)
            return found
        value = self._text_config.get(f"{name}_token_id")
        value = value[0] if isinstance(value, list) and value else value
        return value if isinstance(value, int) and 0 <= value < self.vocab_size else None

    def special_ids(self, width: int) -> SpecialIds:
        """Those below `width`. A stop token is often named in one file only, so all count."""
        generation = self.source.read_json("generation_config.json") or {}
        configs = (generation, self.model_config, self._text_config)

        def ids(role: str) -> list[int]:
            given = [config.get(f"{role}_token_id") for config in configs]
            if token := self.named_tokens.get(f"{role}_token"):
                given.append(self.backend.token_to_id(token))
            flat = (i for item in given for i in (item if isinstance(item, list) else [item]))
            return list(dict.fromkeys(i for i in flat if type(i) is int and 0 <= i < width))

        bos, pad = (next(iter(ids(role)), None) for role in ("bos", "pad"))
        return SpecialIds(bos, tuple(ids("eos")), pad)

    @functools.cached_property
    def pad_id(self) -> int:
        """Padding is masked out, so with no pad token any valid id will do."""
        choices = (self.token_id("pad"), self._stored_padding.get("pad_id"), self.token_id("eos"))
        return next((choice for choice in choices if choice is not None), 0)

    @property
    def padding_side(self) -> Literal["left", "right"]:
        side = self.config.get("padding_side") or self._stored_padding.get("direction")
        return "left" if side == "left" else "right"

    @property
    def makes_type_ids(self) -> bool:
        if names := self.config.get("model_input_names"):
            return "token_type_ids" in names
        if self.model_config:
            return (self._text_config.get("type_vocab_size") or 0) > 1
        # Llama's pair frame has segment 1 too, but unlike BERT's it closes neither text.
        return any(self.pair.text_types) and bool(self.pair.specials[-1])

    @property
    def position_limit(self) -> int | None:
        return facts.positions(self.model_config) or facts.positions(self.config)

    @functools.cached_property
    def unknown_id(self) -> int | None:
        """The id that stands for text the vocabulary cannot spell, if there is such text."""
        if type(self.backend.model).__name__ == "Unigram":
            return (
                self.token_id("unk")
                if "unk_token" in self.named_tokens
                else self.backend.token_to_id("<unk>")
            )
        token = getattr(self.backend.model, "unk_token", None)
        return self.backend.token_to_id(token) if token else None

    @functools.cached_property
    def is_special(self) -> NDArray[np.bool_]:
        """By id. The unknown token stands for real text, so it does not count."""
        table = np.zeros(self.vocab_size, bool)
        table[[i for i, t in self.backend.get_added_tokens_decoder().items() if t.special]] = True
        table[[i for ids in self.single.specials + self.pair.specials for i in ids]] = True
        if self.unknown_id is not None and self.unknown_id != self.token_id("eos"):
            table[self.unknown_id] = False
        return table

    def decode(self, ids: list[int]) -> str:
        text: str = self.backend.decode(ids, skip_special_tokens=False)
        return text

    def describe(self) -> Input:
        """Record only the tokenizer files, with no lineage: the weights play no part."""
        source = self.source
        names = source.side_files(TOKENIZER_FILES)
        digest = tree_digest({name: hash_file(source.folder / name) for name in names})
        path = None if source.hub_id else absolute(source.folder)
        return Input("tokenizer", path, source.hub_id, source.revision, digest.sha256)

    def summary(self) -> dict[str, Any]:
        """What a manifest holds, which is also all that `stats` needs."""
        return {
            "fingerprint": tokenizer_fingerprint(self.source.folder),
            "vocab_size": self.vocab_size,
            "special_ids": np.flatnonzero(self.is_special).tolist(),
            "unknown_id": self.unknown_id,
        }


def _add_extra_tokens(backend: Tokenizer, source: ModelSource, config: dict[str, Any]) -> None:
    listed = {i: {"content": t} for t, i in (source.read_json("added_tokens.json") or {}).items()}
    listed |= {int(i): t for i, t in (config.get("added_tokens_decoder") or {}).items()}
    for index, entry in sorted(listed.items()):
        flags = {k: entry[k] for k in ("lstrip", "rstrip", "normalized", "special") if k in entry}
        backend.add_tokens([AddedToken(entry["content"], **flags)])
        if backend.token_to_id(entry["content"]) != index:
            raise ToolError(
                f"{source.name}: the added token {entry['content']!r} cannot have id {index}"
            )
