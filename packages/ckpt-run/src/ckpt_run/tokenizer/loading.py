"""Load a model's tokenizer from its own files.

`AutoTokenizer` rebuilds some tokenizers from a class and gets other ids than the model was trained
on, so `tokenizer.json` is loaded directly, and `settings` adds what the other files say.
"""

import functools
import json
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray
from tokenizers import Tokenizer, processors
from tokenizers.implementations.bert_wordpiece import BertWordPieceTokenizer
from tokenizers.implementations.byte_level_bpe import ByteLevelBPETokenizer

from ckpt_run.model import facts
from ckpt_run.model.fingerprint import fingerprint_vocabulary, tokenizer_fingerprint
from ckpt_run.tokenizer import framing, settings
from ckpt_run.tokenizer.chat import ChatTemplate, load_template
from ckpt_run.tokenizer.conversion import SENTENCEPIECE_FILES, convert_tokenizer
from manifest_common import Row, ToolError
from manifest_common.disk.files import absolute, json_bytes, member
from manifest_common.disk.hashing import hash_file, tree_digest
from manifest_common.manifest import Input
from manifest_common.model.layout import TOKENIZER_FILES
from manifest_common.model.source import ModelSource

_VOCABULARIES = ("vocab.txt", "vocab.json", "tekken.json", *SENTENCEPIECE_FILES)


class NoTokenizer(ToolError):
    """The folder holds no vocabulary of any kind."""


@dataclass(frozen=True)
class SpecialIds:
    bos: int | None
    eos: tuple[int, ...]
    pad: int | None


class ModelTokenizer:
    def __init__(self, source: ModelSource) -> None:
        self.source = source
        self.model_config = source.read_json("config.json") or {}
        self._text_config = facts.text_sizes(self.model_config)
        self.config = settings.read_config(source)
        self.named_tokens = settings.named_tokens(self.config)
        self._family = settings.family_of(self.config, self.model_config)
        self.backend = self._load()
        settings.apply_rules(self.backend, source, self.config, self._family)
        settings.add_tokens(self.backend, source, self.config, self._family)
        self.backend.encode_special_tokens = self.config.get("split_special_tokens", False)
        self._stored_padding = self.backend.padding or {}
        stored_side = (self.backend.truncation or {}).get("direction", "right")
        self.truncation_side: str = self.config.get("truncation_side", stored_side)
        # Some files pad and truncate by themselves.
        self.backend.no_padding()
        self.backend.no_truncation()
        self.vocab_size: int = max(self.backend.get_vocab().values(), default=-1) + 1
        self.single, self.pair = (
            framing.learn_frame(self.backend, texts, self.vocab_size) for texts in (1, 2)
        )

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
            data = json_bytes(path)
            loaded: Tokenizer = Tokenizer.from_str(data.decode(json.detect_encoding(data)))
            return loaded
        except (ToolError, OSError):
            raise
        except Exception as error:  # tokenizers raises the base class
            raise ToolError(f"cannot load the tokenizer of {source.name}: {error}") from error

    def _from_vocabulary(self) -> Tokenizer:
        """Older models ship a vocabulary alone, and leave the rules to the class they name."""
        family = self._family
        words, pieces, merges = (
            member(self.source.folder, n) for n in ("vocab.txt", "vocab.json", "merges.txt")
        )
        built: Any
        if words.is_file() and family in ("", *settings.WORDPIECE):
            built = BertWordPieceTokenizer(
                str(words),
                lowercase=self.config.get("do_lower_case", True),
                strip_accents=self.config.get("strip_accents"),
                handle_chinese_chars=self.config.get("tokenize_chinese_chars", True),
            )
        elif pieces.is_file() and merges.is_file() and family in settings.BYTE_LEVEL:
            spaced = bool(self.config.get("add_prefix_space"))
            built = ByteLevelBPETokenizer(str(pieces), str(merges), spaced)
            usual = ("<|endoftext|>", "<s>", "</s>", "<pad>", "<unk>", "<mask>")
            built.add_special_tokens([t for t in usual if built.token_to_id(t) is not None])
            if family != "gpt2":
                end, start = ((token, built.token_to_id(token)) for token in ("</s>", "<s>"))
                built.post_processor = processors.RobertaProcessing(end, start)
            else:
                bos, eos = self._added_around("bos"), self._added_around("eos")
                built.post_processor = processors.TemplateProcessing(
                    [*bos, "$A", *eos],
                    [*bos, "$A", *eos, *bos, "$B", *eos],
                    [(token, built.token_to_id(token)) for token in {*bos, *eos}],
                )
        elif self.source.side_files(_VOCABULARIES):
            built = convert_tokenizer(self.source)
        else:
            self.source.refuse_adapter()
            found = self.source.other_format()
            if found and (found.title == "GGUF" or not self.model_config):
                raise NoTokenizer(found.refusal(self.source.name))
            raise NoTokenizer(
                f"{self.source.name} has no tokenizer.json; "
                "copy the model's tokenizer files into its folder"
            )
        backend: Tokenizer = Tokenizer.from_str(built.to_str())
        return backend

    def _added_around(self, role: str) -> list[str]:
        if not self.config.get(f"add_{role}_token"):
            return []
        return [self.named_tokens.get(f"{role}_token", "<|endoftext|>")]

    @functools.cached_property
    def fingerprint(self) -> str:
        """What rows and packages record. It goes by the vocabulary's file, if there is one."""
        stored = tokenizer_fingerprint(self.source.folder)
        return stored or fingerprint_vocabulary(self.backend.get_vocab())

    def cut(self, row: Row, length: int) -> Row:
        """A row's real tokens, as this tokenizer would have cut its text or its pair."""
        return framing.cut_row(row, length, (self.single, self.pair), self.truncation_side)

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
            if role == "eos":
                given.append(self.end_of_turn)
            flat = (i for item in given for i in (item if isinstance(item, list) else [item]))
            return list(dict.fromkeys(i for i in flat if type(i) is int and 0 <= i < width))

        bos, pad = (next(iter(ids(role)), None) for role in ("bos", "pad"))
        return SpecialIds(bos, tuple(ids("eos")), pad)

    @functools.cached_property
    def end_of_turn(self) -> int | None:
        """The token with which the chat template closes an answer."""
        template = load_template(self)
        return next(iter(self.turn_closers(template)), None) if template else None

    def turn_closers(self, template: ChatTemplate) -> list[int]:
        """The tokens that close the last answer of a chat, and an earlier one."""
        added, closers = self.backend.get_added_tokens_decoder(), []
        for ending in template.turn_endings():
            ids = self.encode(ending)
            marks = [
                i for i in ids if i in added and added[i].content.strip() and i != self.unknown_id
            ]
            if marks:
                closers.append(int(min(marks, key=lambda i: not added[i].special)))
        return closers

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
            return (facts.size_of(self._text_config, "type_vocab_size") or 0) > 1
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

    def encode(self, text: str) -> list[int]:
        """The ids of a text, with no special tokens added."""
        return list(self.backend.encode(text, add_special_tokens=False).ids)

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
            "fingerprint": self.fingerprint,
            "vocab_size": self.vocab_size,
            "special_ids": np.flatnonzero(self.is_special).tolist(),
            "unknown_id": self.unknown_id,
        }


def row_cutter(source: ModelSource, causal: bool) -> Callable[[Row, int], Row]:
    """How rows are cut to a length for a model, which may have no tokenizer."""
    if causal:
        return framing.first_tokens
    try:
        return ModelTokenizer(source).cut
    except NoTokenizer:
        return functools.partial(framing.cut_row, frames=None)
