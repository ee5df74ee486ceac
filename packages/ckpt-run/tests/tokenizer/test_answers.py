"""Each template here does one thing that real ones do. The answers' text is written out by hand."""

import json
from itertools import compress

import pytest
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import AutoTokenizer

from ckpt_run.tokenizer.answers import ChatEncoder
from ckpt_run.tokenizer.chat import load_template
from ckpt_run.tokenizer.framing import cut_row, first_tokens
from ckpt_run.tokenizer.loading import ModelTokenizer
from ckpt_run.tokenizer.spelling import Speller
from manifest_common import Row
from manifest_common.model.source import ModelSource

CALLS = "{% for c in m.tool_calls or [] %}<call>{{ c.function | tojson }}{% endfor %}"
BODY = "{{ m.content | trim }}" + CALLS
PROMPT = "{% if add_generation_prompt %}<assistant>{% endif %}"
PLAIN = "{% for m in messages %}<{{ m.role }}>" + BODY + "<end> {% endfor %}" + PROMPT
GENERATION = (
    "{% for m in messages %}<{{ m.role }}>{% if m.role == 'assistant' %}{% generation %}"
    f"{BODY}<end>{{% endgeneration %}}{{% else %}}{BODY}<end>{{% endif %}} {{% endfor %}}{PROMPT}"
)
# The system prompt moves into the last question, and an answer has no header.
MOVING = (
    "{% set last = (messages | selectattr('role', 'eq', 'user') | list)[-1] %}"
    "{% for m in messages if m.role != 'system' %}{% if m.role == 'assistant' %}" + BODY + "<end>"
    "{% else %}[{% if m is sameas last and messages[0].role == 'system' %}"
    "{{ messages[0].content }}{% endif %}{{ m.content | tojson }}]{% endif %}{% endfor %}"
)
# Only the last turn keeps its thought, and the switch puts an empty one in the prompt.
THINKING = (
    "{% for m in messages %}<{{ m.role }}>{% if loop.last and m.role == 'assistant' %}"
    "<think>{{ m.reasoning_content }}</think>{% endif %}" + BODY + "<end>{% endfor %}"
    "{% if add_generation_prompt %}<assistant>"
    "{% if enable_thinking is false %}<think></think>{% endif %}{% endif %}"
)
ALWAYS_THINKS = PLAIN.replace("<assistant>", "<assistant><think>")
LAST_ENDS_OTHERWISE = PLAIN.replace(
    "<end>", "{{ '<end>' if m == messages[-1] and m.role == 'assistant' else '<pause>' }}"
)
NO_END_TOKEN = PLAIN.replace("<end> ", "|")
CHAT = [
    {"role": "system", "content": "Be brief."},
    {"role": "user", "content": ' Say "é" \n'},
    {"role": "assistant", "content": "é"},
    {"role": "user", "content": "é"},
    {"role": "assistant", "content": "", "tool_calls": [{"function": {"name": "f"}}]},
    {"role": "tool", "content": "7"},
    {"role": "assistant", "content": "7"},
]
CALL = '<call>{"name": "f"}'


def tokenizer_with(folder, template, merges=()):
    pieces = [*sorted(pre_tokenizers.ByteLevel.alphabet()), *map("".join, merges)]
    made = Tokenizer(models.BPE({piece: at for at, piece in enumerate(pieces)}, list(merges)))
    made.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    made.decoder = decoders.ByteLevel()
    made.add_special_tokens(["<end>", "<pause>", "<think>", "<call>"])
    folder.mkdir(exist_ok=True)
    made.save(str(folder / "tokenizer.json"))
    config = {"chat_template": template, "tokenizer_class": "PreTrainedTokenizerFast"}
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    return ModelTokenizer(ModelSource(folder))


def marked(tokenizer, chat, **options):
    return ChatEncoder(tokenizer, load_template(tokenizer)).row(chat, **options)


def answer_mask(row):
    places = range(len(row.input_ids))
    return [any(start <= at < stop for start, stop in row.answers) for at in places]


def answers(tokenizer, row):
    return [tokenizer.decode(row.input_ids[start:stop]) for start, stop in row.answers]


@pytest.mark.parametrize(
    ("template", "endings"),
    [
        *((template, ["<end>"] * 3) for template in (PLAIN, MOVING, THINKING, ALWAYS_THINKS)),
        (LAST_ENDS_OTHERWISE, ["<pause>", "<pause>", "<end>"]),
        (PLAIN.removesuffix(PROMPT), ["<end>"] * 3),
        (NO_END_TOKEN, ["|"] * 3),
    ],
)
def test_an_answer_runs_from_its_prompt_through_the_end_of_its_turn(tmp_path, template, endings):
    tokenizer = tokenizer_with(tmp_path, template)
    row = marked(tokenizer, CHAT)
    expected = [text + end for text, end in zip(["é", CALL, "7"], endings, strict=True)]
    assert answers(tokenizer, row) == expected
    theirs = AutoTokenizer.from_pretrained(tmp_path).apply_chat_template(CHAT, return_dict=True)
    assert row.input_ids == theirs["input_ids"]


def test_the_marks_are_those_of_a_template_that_has_its_own(tmp_path):
    row = marked(tokenizer_with(tmp_path, GENERATION), CHAT)
    theirs = AutoTokenizer.from_pretrained(tmp_path).apply_chat_template(
        CHAT, return_dict=True, return_assistant_tokens_mask=True
    )
    assert answer_mask(row) == theirs["assistant_masks"]


def test_a_thought_is_part_of_the_answer(tmp_path):
    tokenizer = tokenizer_with(tmp_path, THINKING)
    assert load_template(tokenizer).has_thinking_switch
    row = marked(tokenizer, [CHAT[1], CHAT[2] | {"reasoning_content": "Hm"}], thinking=True)
    assert answers(tokenizer, row) == ["<think>Hm</think>é<end>"]


def test_a_greeting_and_an_open_question_are_no_answers(tmp_path):
    tokenizer = tokenizer_with(tmp_path, PLAIN)
    row = marked(tokenizer, [CHAT[6], CHAT[1], CHAT[2], CHAT[6], CHAT[3]])
    assert answers(tokenizer, row) == ["é<end> <assistant>7<end>"]
    assert marked(tokenizer, CHAT[:2]).answers == ()


def test_a_cut_keeps_the_marks_and_shows_what_it_took():
    row = Row([0, *range(1, 11)], [0] + [1] * 10, answers=((2, 4), (6, 9)))
    assert first_tokens(row, 7).answers == ((2, 4), (6, 9))
    assert answer_mask(first_tokens(row, 7)) == [0, 0, 1, 1, 0, 0, 1]
    assert first_tokens(row, 2).answers == ((2, 4),)
    ending = cut_row(row, 6, None, "left")
    assert list(compress(ending.input_ids, answer_mask(ending))) == [7, 8, 9]


def test_marks_follow_a_row_into_another_vocabulary(tmp_path):
    whole = tokenizer_with(tmp_path / "whole", PLAIN, [("n", "a"), ("e", "r"), ("Ã", "©")])
    smaller = tokenizer_with(tmp_path / "smaller", PLAIN)
    row = marked(whole, CHAT)
    respelled = Speller(whole).respell(row, smaller.backend, smaller=True)
    assert len(respelled.input_ids) > len(row.input_ids)
    assert respelled == marked(smaller, CHAT)
    assert Speller(smaller).respell(respelled, whole.backend, smaller=False) == row
