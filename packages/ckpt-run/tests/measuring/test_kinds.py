"""The total's kinds beyond English text: answers, tool calls, thinking and languages."""

import math

import pytest
import torch
from ckpt_models import FAMILIES, TEMPLATE, save_tiny, save_tokenizer, tiny, token_ids
from tokenizers import Tokenizer, decoders, models

from ckpt_run.abilities import LANGUAGES
from ckpt_run.limits import TotalLimits, call_checks
from ckpt_run.measuring import texts
from ckpt_run.measuring.judging import judge
from ckpt_run.measuring.kept_calls import CallCounter
from ckpt_run.measuring.reference import Reference
from ckpt_run.measuring.scoring import scored, targets
from ckpt_run.measuring.total import Total
from ckpt_run.running import branches
from ckpt_run.tokenizer.loading import ModelTokenizer
from manifest_common import Row, open_checkpoint
from manifest_common.model.source import ModelSource

LISTS_TOOLS = "{% if tools %}{{ tools | tojson }}{% endif %}"
CALLS = LISTS_TOOLS + TEMPLATE.replace(
    "^", "{% for c in m.tool_calls or [] %}<{{ c.function | tojson }}>{% endfor %}^"
)
THINKS = TEMPLATE.replace("{{ m.content }}", "{{ m.reasoning_content }}{{ m.content }}")
SWITCH = "{{ 'think ' if enable_thinking }}"
CAUSAL = [family for family in FAMILIES if family not in ("bert", "t5")]


def chat_model(folder, template=CALLS):
    save_tiny(folder, max_position_embeddings=2048)
    return open_checkpoint(save_tokenizer(folder, template))


def answers_of(checkpoint, rows):
    return [ModelTokenizer(checkpoint.source).decode(targets(row)) for row in rows]


@pytest.mark.parametrize("family", CAUSAL)
def test_rows_that_share_a_prompt_get_the_logits_of_their_answers(family, tmp_path, monkeypatch):
    model, prompt = tiny(family, torch.float32), token_ids(1, 50)[0].tolist()
    model.save_pretrained(tmp_path)
    endings = token_ids(3, 12, seed=2).tolist()
    rows = [Row(prompt + ids, [1] * 62, answers=((53, 56), (58, 62))) for ids in endings]
    shared, run = [], branches.run_branches
    monkeypatch.setattr(branches, "run_branches", lambda *a: shared.append(run(*a)) or shared[-1])

    found = torch.cat([*map(torch.from_numpy, Reference(open_checkpoint(tmp_path)).outputs(rows))])
    with torch.no_grad():
        whole = model(torch.tensor([row.input_ids for row in rows])).logits
    expected = whole[:, [52, 53, 54, 57, 58, 59, 60]].flatten(0, 1)
    assert torch.allclose(found, expected, atol=1e-3)
    assert shared[0] is not None or family not in ("llama", "qwen3", "granite", "gpt2")


def test_the_kinds_follow_the_template_and_the_card(tmp_path):
    checkpoint = chat_model(tmp_path, SWITCH + LISTS_TOOLS + THINKS)
    (tmp_path / "README.md").write_text("---\nlanguage: [en, de, fr]\n---\n")
    kinds = texts.built_in_rows(checkpoint, True, None)
    assert list(kinds) == ["prose", "code", "chat", "tools", "thinking", "German", "French"]
    assert list(texts.built_in_rows(checkpoint, False, None))[2:] == ["German", "French"]
    assert (
        answers_of(checkpoint, kinds["thinking"])[0]
        == "Try 7: 7 times 13 is 91.No, it is 7 times 13.^"
    )
    # This template writes no call itself.
    assert answers_of(checkpoint, kinds["tools"])[1].startswith('{"name": "track_parcel"')


def test_each_language_has_text():
    assert texts._read("languages").keys() == LANGUAGES.keys()


def test_tool_rows_shrink_to_fit_or_are_named_as_left_out(tmp_path, caplog):
    checkpoint = chat_model(tmp_path)
    whole, short = (texts.built_in_rows(checkpoint, True, size)["tools"] for size in (None, 512))
    assert len(whole[0].input_ids) > 512 >= max(len(row.input_ids) for row in short)
    assert answers_of(checkpoint, short)[1] == answers_of(checkpoint, whole)[1]

    reference = Reference(checkpoint)
    kinds = texts.standing_rows(reference, None, 128)
    total = Total(checkpoint.describe(), reference, None, kinds, TotalLimits())
    assert total.figures(total.measure(reference.outputs))["left_out"] == ["tools"]
    assert "need a context of" in caplog.text


def following(rows, spoiled=()):
    """The logits of a model that writes each row's answer, but for the last brace of some."""
    for number, row in enumerate(rows):
        wanted = targets(row) + [0] * int(scored(row)[-1])
        if number in spoiled:
            start, stop = row.answers[0]
            wanted[stop - start - 3] = wanted[4]
        yield 10 * torch.nn.functional.one_hot(torch.tensor(wanted), 96).float().numpy()


@pytest.mark.parametrize(("lost", "passed"), [(0, True), (5, True), (6, False)])
def test_losing_over_a_third_of_the_calls_fails(lost, passed, tmp_path, monkeypatch):
    checkpoint = chat_model(tmp_path)
    monkeypatch.setattr(Reference, "outputs", lambda _, rows: following(rows))
    kinds = {"tools": texts.built_in_rows(checkpoint, True, None)["tools"]}
    total, lifted = (
        Total(checkpoint.describe(), Reference(checkpoint), None, kinds, TotalLimits.parse(limit))
        for limit in (None, "none")
    )
    found = total.measure(lambda rows: following(rows, range(lost)))
    assert total.figures(found)["calls"] == {"prompts": 16, "made": 16, "kept": 16 - lost}
    checks = {check.name: check.passed for check in total.checks(found)}
    assert checks == {"total_kl": True, "total_calls": passed}
    assert [check.passed for check in found.checks(0.5)] == [True, passed]
    assert lifted.checks(found) == []


def test_of_a_few_calls_only_losing_most_fails():
    least = [check.limit for made in range(8) for check in call_checks(made, 0)]
    assert least == [0, 1, 2, 2, 3, 4, 5]


@pytest.mark.parametrize(
    ("original", "model", "made", "kept"),
    [
        ("<|go|: |x|y|>|^", "<|go|: |x|y|>|^", 1, 1),
        ("<|go|:|x|y|>|^", "<|go|: |x|y|>|^", 1, 1),  # other spaces
        ("<|go|: |x|y|>|^", "<|go|:|x|y|>|^", 1, 1),
        ("<|go|: |y|x|>|^", "<|go|: |y|go|>|^", 1, 1),  # other words, then an idle doubt
        ("<|go|: |y|y|>|^", "<|go|: |go|y|>|^", 1, 0),
        ("<|go|: |x|y|>|^", "<|go|: |x|x|>|^", 1, 0),
        ("<|go|: |x|y|>|^", " |go|: |x|y|>|^", 1, 0),
        ("<|go|: |x|y|>|^", "<|go|: |x|y|>| ", 1, 0),  # it does not stop
        ("x|go|: |x|y|>|^", "<|go|: |x|y|>|^", 0, 0),  # the original answers in words
    ],
)
def test_which_choices_keep_a_call(original, model, made, kept, tmp_path):
    pieces = ["<", "go", ": ", "x", "y", ">", "^", ":", " "]
    tokenizer = Tokenizer(models.WordLevel({piece: at for at, piece in enumerate(pieces)}, "x"))
    tokenizer.decoder = decoders.Fuse()
    tokenizer.save(str(tmp_path / "tokenizer.json"))
    (tmp_path / "tokenizer_config.json").write_text('{"eos_token": "^"}')
    row = Row([8, *range(7)], [1] * 8, answers=((1, 8),))
    theirs, ours = ([[*map(pieces.index, side.split("|"))]] for side in (original, model))
    found = CallCounter(ModelTokenizer(ModelSource(tmp_path))).count([row], theirs, ours)
    assert (found.made, found.kept) == (made, kept)


def test_bits_per_byte_are_those_of_transformers(tmp_path):
    reference = Reference(chat_model(tmp_path))
    ids = torch.tensor([reference.tokenizer.encode("one byte to a token")])
    found = judge(reference, "data", [Row(ids[0].tolist(), [1] * 19)], reference.outputs)
    with torch.no_grad():
        nats = tiny(max_position_embeddings=2048).float()(ids, labels=ids).loss.item()
    assert found.reference_bits_per_byte == pytest.approx(nats / math.log(2), rel=1e-3)
