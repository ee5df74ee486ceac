"""Small tokenizers of each kind, trained on made-up words, and models that go with them."""

import json
import random
from functools import cache

import prune_models as models
from tokenizers import Tokenizer, decoders, pre_tokenizers, processors, trainers
from tokenizers.models import BPE, Unigram, WordPiece

KINDS = ("wordpiece", "unigram", "byte-level", "byte-fallback")
LATIN, CYRILLIC, GREEK = "abdeiklmnorstu", "абвгдеиклмно", "αβγδεικλμν"
SPECIALS = ["<pad>", "<s>", "</s>", "<unk>"]


def texts(letters, count, seed=0, words=slice(None)):
    """Sentences of a language whose words are more and less frequent."""
    draw = random.Random(letters)
    language = ["".join(draw.choices(letters, k=draw.randint(2, 7))) for _ in range(150)][words]
    draw, weights = random.Random(seed), [1 / (rank + 3) for rank in range(len(language))]
    return [" ".join(draw.choices(language, weights, k=6)) + "." for _ in range(count)]


@cache
def train(kind):
    """Two special tokens come last, as in most chat models, so that a cut has to move them."""
    corpus = [text for letters in (LATIN, CYRILLIC, GREEK) for text in texts(letters, 300)]
    shared = {"vocab_size": 700, "special_tokens": SPECIALS, "show_progress": False}
    if kind == "wordpiece":
        made, trainer = Tokenizer(WordPiece(unk_token="<unk>")), trainers.WordPieceTrainer(**shared)
        made.pre_tokenizer, made.decoder = pre_tokenizers.BertPreTokenizer(), decoders.WordPiece()
    elif kind == "byte-level":
        made = Tokenizer(BPE())
        made.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
        made.decoder = decoders.ByteLevel()
        trainer = trainers.BpeTrainer(initial_alphabet=made.pre_tokenizer.alphabet(), **shared)
    else:
        if kind == "unigram":
            made, trainer = (
                Tokenizer(Unigram()),
                trainers.UnigramTrainer(unk_token="<unk>", **shared),
            )
        else:
            shared["special_tokens"] = SPECIALS + [f"<0x{byte:02X}>" for byte in range(256)]
            made = Tokenizer(BPE(unk_token="<unk>", byte_fallback=True))
            trainer = trainers.BpeTrainer(**shared)
        made.pre_tokenizer = pre_tokenizers.Metaspace()
        made.decoder = decoders.Sequence([decoders.Metaspace(), decoders.ByteFallback()])
    made.train_from_iterator(corpus, trainer)
    data = json.loads(made.to_str())
    made = Tokenizer.from_str(json.dumps(data | {"added_tokens": data["added_tokens"][:4]}))
    made.add_special_tokens(["<end>", "<fill>"])
    frame = [("<s>", 1), ("<end>", made.token_to_id("<end>"))]
    made.post_processor = processors.TemplateProcessing(
        "<s> $A <end>", "<s> $A <end> $B:1 <end>:1", frame
    )
    return made


def save_model(folder, tokenizer, family, part=lambda model: model, **overrides):
    """The table has 5 rows of padding."""
    settings = {
        "vocab_size": tokenizer.get_vocab_size() + 5,
        "num_hidden_layers": 2,
        "max_position_embeddings": 128,
        "eos_token_id": tokenizer.token_to_id("<end>"),
    }
    model = part(models.build(family, **settings | overrides))
    model.save_pretrained(folder)
    tokenizer.save(str(folder / "tokenizer.json"))
    added = tokenizer.get_added_tokens_decoder().items()
    config = {
        "tokenizer_class": "PreTrainedTokenizerFast",
        "pad_token": "<fill>",
        "unk_token": "<unk>",
        "added_tokens_decoder": {i: {"content": t.content, "special": True} for i, t in added},
    }
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    return model


def tokenizer_of(folder):
    return Tokenizer.from_file(str(folder / "tokenizer.json"))


def save_rows(path, tokenizer, sentences):
    return models.write_rows(path, [tokenizer.encode(text).ids for text in sentences])
