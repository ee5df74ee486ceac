"""What a cut of the vocabulary writes, against `tokenizers` and transformers."""

import json
import re
import subprocess
import sys

import prune_models as models
import prune_tokenizers as made
import pytest
import torch
from prune_files import config_of, edit_config, run
from prune_tokenizers import CYRILLIC, GREEK, LATIN, texts, tokenizer_of, train
from tokenizers import Tokenizer, decoders
from tokenizers.models import BPE, WordLevel

from ckpt_prune import vocab
from ckpt_prune.vocabulary.pieces import Pieces
from ckpt_run.model import facts
from manifest_common import CheckFailed

KEPT = texts(LATIN, 40, words=slice(40))


def start(folder, kind="unigram", family="mistral", sentences=KEPT, **overrides):
    model = made.save_model(folder / "in", train(kind), family, **overrides)
    made.save_rows(folder / "rows", train(kind), sentences)
    return model


def cut(capsys, folder, *flags):
    return run(
        capsys, "vocab", folder / "in", "--keep", folder / "rows", "-o", folder / "out", *flags
    )


def old_ids(before, after):
    return [before.token_to_id(after.id_to_token(i)) for i in range(after.get_vocab_size())]


def assert_same_logits(folder, model, before):
    after = tokenizer_of(folder)
    theirs, ours = (torch.tensor([side.encode(KEPT[0]).ids]) for side in (before, after))
    expected = model(input_ids=theirs).logits[..., old_ids(before, after)]
    torch.testing.assert_close(models.load(folder)(input_ids=ours).logits, expected)


@pytest.mark.parametrize(
    ("kind", "family"),
    [
        ("wordpiece", "bert"),
        ("unigram", "mistral"),
        ("byte-level", "llama"),
        ("byte-fallback", "gpt_neox"),
    ],
)
def test_rows_keep_their_pieces_and_the_model_its_logits(tmp_path, capsys, kind, family):
    model, before = start(tmp_path, kind, family), train(kind)
    budget = cut(capsys, tmp_path).json["results"]["tokens_needed"] + 10
    results = cut(capsys, tmp_path, "--max-tokens", budget, "--force").json["results"]
    after = models.tf.AutoTokenizer.from_pretrained(tmp_path / "out")
    config = config_of(tmp_path / "out")
    assert results["tokens_needed"] < len(after) == config["vocab_size"] <= budget
    assert results["scripts"] == ["Latin"]
    assert after.convert_ids_to_tokens(config["eos_token_id"]) == "<end>"
    assert after.pad_token_id == len(after) - 1
    for text in KEPT:
        assert after.convert_ids_to_tokens(after.encode(text)) == before.encode(text).tokens
    for text in texts(LATIN, 20, seed=1):
        assert after.unk_token_id not in after.encode(text)
    foreign = after.encode(texts(GREEK, 1)[0])
    assert (after.unk_token_id in foreign) == (not kind.startswith("byte"))
    spelled = "".join(after.decode([index]) for index in range(len(after)))
    assert not set(spelled) & set(CYRILLIC + GREEK)
    assert_same_logits(tmp_path / "out", model, before)


def test_every_file_of_rows_adds_its_script(tmp_path):
    start(tmp_path)
    made.save_rows(tmp_path / "more", train("unigram"), [GREEK[:2]])
    done = vocab(tmp_path / "in", tmp_path / "out", [tmp_path / "rows", tmp_path / "more"])
    assert done.results["scripts"] == ["Latin", "Greek"]
    after = tokenizer_of(tmp_path / "out")
    assert 3 not in after.encode(GREEK).ids and 3 in after.encode(CYRILLIC).ids


def test_a_budget_that_the_text_does_not_fit_names_the_least_that_does(tmp_path, capsys):
    start(tmp_path, "byte-level")
    before = train("byte-level")
    refusal = cut(capsys, tmp_path, "--max-tokens", 290).error()
    least = int(re.search(r"--max-tokens must be at least (\d+)", refusal)[1])
    assert f"at least {least}" in cut(capsys, tmp_path, "--max-tokens", least - 1).error()
    assert not list(tmp_path.glob("out*"))
    assert "shows which rare words" in cut(capsys, tmp_path, "--max-tokens", least).err
    after = tokenizer_of(tmp_path / "out")
    assert after.get_vocab_size() == least
    assert all(after.encode(text).tokens == before.encode(text).tokens for text in KEPT)


def without_byte_pieces(folder, lacking):
    """As in Gemma, some characters have a piece of their own in place of a byte's."""
    names = [*made.SPECIALS, *(f"<0x{b:02X}>" for b in range(256) if b not in lacking.encode())]
    names += [*lacking, "▁", "a", "b", "я", "<end>"]
    model = BPE({n: i for i, n in enumerate(names)}, [], unk_token="<unk>", byte_fallback=True)
    tokenizer = Tokenizer(model)
    tokenizer.decoder = decoders.ByteFallback()
    made.save_model(folder / "in", tokenizer, "llama")
    made.save_rows(folder / "rows", tokenizer, ["a"])


def test_a_character_stays_if_no_bytes_can_spell_it(tmp_path, capsys):
    without_byte_pieces(tmp_path, "\t\né")
    needed = cut(capsys, tmp_path).json["results"]["tokens_needed"]
    assert cut(capsys, tmp_path, "--max-tokens", needed, "--force").code == 0
    after, text = tokenizer_of(tmp_path / "out"), "a\tb\né я"
    assert after.decode(after.encode(text).ids) == text
    assert after.token_to_id("я") is None


def test_a_lost_byte_fails_the_check(tmp_path, monkeypatch):
    without_byte_pieces(tmp_path, "\t")
    monkeypatch.setattr(Pieces, "bytes", list(range(4, 259)))
    with pytest.raises(CheckFailed, match="lost_characters"):
        vocab(tmp_path / "in", tmp_path / "out", tmp_path / "rows")


def test_a_token_keeps_the_merges_that_reach_it(tmp_path):
    """Both `a bc` and `ab c` give `abc`, and only the second is ever taken."""
    names = [*made.SPECIALS, "a", "b", "c", "ab", "bc", "abc", "<end>"]
    merges = [("a", "b"), ("b", "c"), ("a", "bc"), ("ab", "c")]
    tokenizer = Tokenizer(BPE({n: i for i, n in enumerate(names)}, merges, unk_token="<unk>"))
    made.save_model(tmp_path / "in", tokenizer, "llama")
    rows = made.save_rows(tmp_path / "rows", tokenizer, ["abc"])
    vocab(tmp_path / "in", tmp_path / "out", rows, max_tokens=len(names))
    after = tokenizer_of(tmp_path / "out")
    assert after.encode("abc").tokens == ["abc"] and after.token_to_id("bc") is None


def test_no_file_keeps_an_old_id(tmp_path, capsys):
    start(tmp_path, "byte-level")
    source, before = tmp_path / "in", tokenizer_of(tmp_path / "in")
    before.model.save(str(source))
    before.enable_padding(pad_id=before.token_to_id("<fill>"), pad_token="<fill>")
    before.save(str(source / "tokenizer.json"))
    end, word = before.token_to_id("<end>"), before.get_vocab_size() - 3
    opening = texts(CYRILLIC, 1)[0]
    files = {
        "generation_config.json": {
            "eos_token_id": [2, end],
            "bad_words_ids": [[word, end]],
            "sequence_bias": [[[word], 2]],
        },
        "added_tokens.json": {"<end>": end},
        "config_sentence_transformers.json": {"prompts": {"query": texts(GREEK, 1)[0]}},
    }
    for name, data in files.items():
        (source / name).write_text(json.dumps(data))
    (source / "tokenizer.model").write_bytes(b"stale")
    (source / "chat_template.jinja").write_text(opening + "<end>{{ messages[0].content }}")
    edit_config(source, task_specific_params={"chat": {"image_token_index": end}})
    assert cut(capsys, tmp_path).json["results"]["left_out"] == ["tokenizer.model"]

    out, after = tmp_path / "out", tokenizer_of(tmp_path / "out")
    end, word = after.token_to_id("<end>"), after.token_to_id(before.id_to_token(word))
    assert json.loads((out / "generation_config.json").read_text()) == {
        "eos_token_id": [2, end],
        "bad_words_ids": [[word, end]],
        "sequence_bias": [[[word], 2]],
    }
    assert json.loads((out / "added_tokens.json").read_text()) == {"<end>": end}
    assert config_of(out)["task_specific_params"]["chat"]["image_token_index"] == end
    assert after.padding["pad_id"] == after.token_to_id("<fill>")
    assert not (out / "tokenizer.model").exists()
    older = Tokenizer(BPE.from_file(str(out / "vocab.json"), str(out / "merges.txt")))
    older.pre_tokenizer = after.pre_tokenizer
    for text in (opening, texts(GREEK, 1)[0]):
        assert after.encode(text).tokens == before.encode(text).tokens
        assert older.encode(text).ids == after.encode(text).ids[1:-1]


def test_a_tokenizer_of_vocab_txt_alone(tmp_path, capsys):
    words = ["[PAD]", *(f"[unused{i}]" for i in range(9)), "[UNK]", "[CLS]", "[SEP]", "[MASK]"]
    words += ["a", "b", "я", "##a", "##b", "##я", "ab", "ba"]
    models.save(tmp_path / "in", "bert", vocab_size=len(words), num_hidden_layers=1)
    (tmp_path / "in" / "vocab.txt").write_text("\n".join(words) + "\n")
    models.write_rows(tmp_path / "rows", [[11, 21, 12]])
    assert cut(capsys, tmp_path, "--max-tokens", 20).code == 0
    expected = [*words[:4], *words[10:16], "##a", "##b", "ab", "ba"]
    assert (tmp_path / "out" / "vocab.txt").read_text().split() == expected
    after = models.tf.AutoTokenizer.from_pretrained(tmp_path / "out")
    assert after.encode("BA") == [5, 13, 6]


def test_positions_that_count_from_the_padding_id(tmp_path):
    tokenizer, pad = train("wordpiece"), 40
    settings = models.BASE | {"vocab_size": tokenizer.get_vocab_size(), "pad_token_id": pad}
    model = models.tf.RobertaModel(models.tf.RobertaConfig(**settings)).eval()
    model.save_pretrained(tmp_path / "in")
    tokenizer.save(str(tmp_path / "in" / "tokenizer.json"))
    vocab(tmp_path / "in", tmp_path / "out", made.save_rows(tmp_path / "rows", tokenizer, KEPT))
    ours = models.tf.AutoModel.from_pretrained(tmp_path / "out")
    ids = (
        torch.tensor([t.encode(KEPT[0]).ids]) for t in (tokenizer, tokenizer_of(tmp_path / "out"))
    )
    torch.testing.assert_close(model(next(ids))[0], ours(next(ids))[0])


def test_per_layer_tables(tmp_path, capsys):
    size = train("unigram").get_vocab_size()
    model = start(
        tmp_path,
        family="gemma3n_text",
        vocab_size_per_layer_input=size,
        hidden_size_per_layer_input=4,
        num_kv_shared_layers=0,
        head_dim=8,
        layer_types=["sliding_attention", "full_attention"],
        activation_sparsity_pattern=[0.0, 0.0],
    )
    assert len(cut(capsys, tmp_path).json["results"]["tables"]) == 2
    assert_same_logits(tmp_path / "out", model, train("unigram"))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"quantization_config": {"quant_method": "torchao"}}, "quantized with torchao"),
        ({"is_encoder_decoder": True}, "encoder-decoder"),
        ({"vision_config": {"vocab_size": 8, "vocab_offset": 90}}, "vocab_offset"),
        ({"vocab_size": 9999}, "no token table"),
    ],
)
def test_refused_by_name(tmp_path, capsys, change, message):
    start(tmp_path)
    edit_config(tmp_path / "in", **change)
    assert message in cut(capsys, tmp_path).error()


def test_other_refusals(tmp_path, capsys):
    size = start(tmp_path).config.vocab_size
    (tmp_path / "out.held-out.jsonl").write_text("somebody's file")
    assert "already exists" in cut(capsys, tmp_path).error()
    (tmp_path / "out.held-out.jsonl").unlink()
    models.write_rows(tmp_path / "rows", [[size]])
    assert "calib-data build" in cut(capsys, tmp_path).error()
    models.write_rows(tmp_path / "rows", [[0]])
    Tokenizer(WordLevel({"a": 0}, "a")).save(str(tmp_path / "in" / "tokenizer.json"))
    assert "WordLevel" in cut(capsys, tmp_path).error()
    models.edit_tensors(tmp_path / "in", lambda t: t.update({"idf.values": torch.ones(size)}))
    assert "idf.values" in cut(capsys, tmp_path).error()


def test_it_runs_from_a_pipe_without_torch(tmp_path):
    start(tmp_path)
    script = (
        "import sys; sys.modules.update(torch=None, transformers=None);"
        "from ckpt_prune.cli import main; sys.exit(main('vocab in --keep - -o out'.split()))"
    )
    rows = (tmp_path / "rows").read_bytes()
    subprocess.run([sys.executable, "-c", script], input=rows, cwd=tmp_path, check=True)
    assert (tmp_path / "out" / "model.safetensors").is_file()


def test_a_prompt_keeps_the_tokens_that_it_has_when_lowercased(tmp_path, capsys):
    start(tmp_path)
    prompt = texts(CYRILLIC, 1)[0]
    files = {
        "config_sentence_transformers.json": {"prompts": {"query": prompt.upper()}},
        "sentence_bert_config.json": {"do_lower_case": True},
    }
    for name, data in files.items():
        (tmp_path / "in" / name).write_text(json.dumps(data))
    cut(capsys, tmp_path)
    before, after = (tokenizer_of(tmp_path / name).encode(prompt) for name in ("in", "out"))
    assert list(map(tokenizer_of(tmp_path / "out").id_to_token, after.ids)) == before.tokens


def test_an_id_that_the_config_leaves_to_its_class_is_renumbered(tmp_path, capsys, monkeypatch):
    start(tmp_path)
    defaults = facts.class_defaults({"model_type": "mistral"})
    monkeypatch.setitem(defaults, "pad_token_id", train("unigram").token_to_id("<fill>"))
    config = config_of(tmp_path / "in")
    config.pop("pad_token_id", None)
    (tmp_path / "in/config.json").write_text(json.dumps(config))
    cut(capsys, tmp_path)
    out = tmp_path / "out"
    assert config_of(out)["pad_token_id"] == tokenizer_of(out).token_to_id("<fill>")
