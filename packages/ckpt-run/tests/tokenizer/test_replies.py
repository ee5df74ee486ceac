import json
import random

import pytest
from tokenizers import Tokenizer, models

from ckpt_run.tokenizer.calls import read_section
from ckpt_run.tokenizer.chat import ChatTemplate
from ckpt_run.tokenizer.loading import ModelTokenizer
from ckpt_run.tokenizer.marks import CallMarks, Marks, ThoughtMarks, read_marks
from ckpt_run.tokenizer.replies import ReplyReader
from manifest_common.model.source import ModelSource

NAME, ARGUMENTS = "{{ c.function.name }}", "{{ c.function.arguments | tojson }}"
THINK = ThoughtMarks("<think>", "</think>")


def each(argument):
    return "{% for k, v in c.function.arguments.items() %}" + argument + "{% endfor %}"


def marks_of(folder, call, special=(), **config):
    made = Tokenizer(models.BPE())
    made.add_special_tokens(["<|end_of_text|>", "<|image|>", *special])
    made.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    source = (
        "{% for m in messages %}{{ m.role }}: {{ m.content }}{% for c in m.tool_calls %}"
        + call
        + "{% endfor %}<|end_of_text|>{% endfor %}"
    )
    return read_marks(ModelTokenizer(ModelSource(folder)), ChatTemplate(source, {}))


@pytest.mark.parametrize(
    ("call", "special", "expected"),
    [
        (
            "<tool_call>{{ c.function | tojson }}</tool_call>",
            [],
            CallMarks("json", "<tool_call>", "</tool_call>", as_fields=True),
        ),
        (
            f'{{"name": "{NAME}", "parameters": {ARGUMENTS}}}',
            ["<|python_tag|>"],
            CallMarks("json", "<|python_tag|>", bare=True, as_fields=True),
        ),
        (
            f"[TOOL_CALLS]{NAME}[ARGS]{ARGUMENTS}",
            ["[TOOL_CALLS]", "[ARGS]"],
            CallMarks("named", "[TOOL_CALLS]", as_fields=True),
        ),
        (
            f"<tool_calls><tool_call>{NAME}{{{{ ' ' + c.function.arguments }}}}</tool_calls>",
            [],
            CallMarks("named", "<tool_calls>", "</tool_calls>"),
        ),
        (
            f"<tool_call><function={NAME}>"
            + each("<parameter={{ k }}>{{ v }}</parameter>")
            + "</function></tool_call>",
            [],
            CallMarks("xml", "<tool_call>", "</tool_call>", as_fields=True),
        ),
        (
            f"<|tool_call>call:{NAME}{{{{ '{{' }}}}"
            + each('{{ k }}:<|"|>{{ v }}<|"|>')
            + "}<tool_call|><|tool_response>",
            ["<|tool_call>", "<tool_call|>", '<|"|>'],
            CallMarks("gemma", "<|tool_call>", "<tool_call|>", as_fields=True),
        ),
        (
            f"<|act|>[{NAME}(" + each("{{ k }}='{{ v }}'") + ")]<|/act|>",
            ["<|act|>", "<|/act|>"],
            CallMarks("other", "<|act|>", "<|/act|>", as_fields=True),
        ),
        (f"please run {NAME}", [], CallMarks("other", as_fields=True)),
        ("", ["<|tool_call|>"], CallMarks("json", "<|tool_call|>")),
        ("", [], None),
    ],
)
def test_a_template_shows_how_its_model_calls(call, special, expected, tmp_path):
    kept = tuple(range(2, 2 + len(special)))
    assert marks_of(tmp_path, call, special) == Marks(None, expected, kept)


def test_a_response_template_gives_marks_and_reads_calls(tmp_path):
    function = {"name": "{content.do}", "arguments": "{content.with}"}
    fields = {
        "thinking": {"open": "<hm>\n", "close": "</hm>"},
        "tool_calls": {
            "open": "<do>",
            "close": "</do>",
            "repeats": True,
            "content": "json",
            "transform": {"type": "function", "function": function},
        },
    }
    declared = {"start_anchor": "assistant:", "fields": fields}
    marks = marks_of(tmp_path, "", ["<hm>", "</hm>"], response_template=declared)
    reply = '<hm>So.</hm><do>{"do": "tide", "with": {"days": 2}}</do>'
    parts = ReplyReader(marks, response_template=declared).read(reply)
    assert (parts.thought, parts.calls, parts.text) == ("So.", [("tide", {"days": 2})], "")


@pytest.mark.parametrize("value", ["NaN", '"\\ud83d"'])
def test_a_call_that_json_cannot_pass_on_is_not_read(value):
    assert read_section(f'{{"name": "f", "arguments": {{"a": {value}}}}}', "json") == []


@pytest.mark.parametrize(
    "calls",
    [
        None,
        CallMarks("json", "<tool_call>", "</tool_call>"),
        CallMarks("json", "<tool_call>", bare=True),
    ],
)
def test_what_is_shown_while_a_reply_grows_is_never_taken_back(calls):
    reader = ReplyReader(Marks(THINK, calls), [{"function": {"name": "f"}}])
    words = ["<think>", "</think>", "<tool_call>", "</tool_call>", "<t", " ", "\n", "a", "{", "}"]
    words += ['{"name":"f","arguments":{}}'] * 2
    generator = random.Random(0)
    for _ in range(300):
        reply = "".join(generator.choices(words, k=7))
        whole = reader.read(reply)
        for end in range(len(reply) + 1):
            part = reader.read(reply[:end], finished=False)
            assert whole.text.startswith(part.text), reply
            assert whole.thought.startswith(part.thought), reply
