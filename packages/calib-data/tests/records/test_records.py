import json

import numpy as np
import pytest
from calib_fixtures import BOS, ids, texts, write, write_llama

from calib_data import conversations, prepare
from manifest_common import ToolError, UsageError

TURNS = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Yo"}]
RENDERED = "user:Hi</s>assistant:Yo</s>"
SAID = "{% for m in messages %}{{ m.content }}{% endfor %}"
TOOL_TEMPLATE = (
    "{% for t in tools or [] %}[{{ t.function.name }}]{% endfor %}"
    "{% for m in messages %}{{ m.role }}:{{ m.content }}{% for c in m.tool_calls %}"
    "{{ c.function.name }}({{ c.function.arguments|tojson }}){% endfor %};{% endfor %}"
)
SHAREGPT_CALL = {
    "conversations": [
        {"from": "human", "value": "Add"},
        {"from": "function_call", "value": '{"name": "add", "arguments": {"a": 1}}'},
        {"from": "observation", "value": "2"},
    ],
    "tools": '[{"name": "add"}]',
}
OPENAI_CALL = {
    "messages": [
        {"role": "user", "content": "Add", "tool_calls": None},
        {
            "role": "assistant",
            "content": None,
            "tool_calls": [
                {"type": "function", "function": {"name": "add", "arguments": '{"a": 1}'}}
            ],
        },
        {"role": "tool", "content": "2"},
    ],
    "tools": [{"type": "function", "function": {"name": "add"}}],
}
WITH_IMAGE = [
    {"role": "user", "content": [{"type": "image", "url": "a.png"}, {"type": "text", "text": "Hi"}]}
]


@pytest.mark.parametrize(
    "row",
    [
        TURNS,
        {"messages": TURNS, "text": "unused"},
        [TURNS[0] | {"role": " User "}, TURNS[1]],
        {"Messages": json.dumps(TURNS)},
        {"conversations": [{"from": "human", "value": "Hi"}, {"from": "gpt", "value": "Yo"}]},
        {"messages": [{"role": "user", "content": [{"type": "text", "text": "Hi"}]}, TURNS[1]]},
        {"instruction": "Hi", "input": "", "output": "Yo"},
        {"prompt": "Hi", "completion": "Yo", "messages": None},
        {"prompt": TURNS[:1], "completion": TURNS[1:]},
    ],
)
def test_chat_dialects_give_one_bos_and_the_same_row(llama, row):
    rows = prepare([row], llama)
    assert rows.text(0) == "<s>" + RENDERED
    assert ids(rows)[0].count(BOS) == 1


def test_an_instruction_keeps_its_input_and_system_prompt(llama):
    row = {"system": "S", "instruction": "Do", "input": "this", "output": 7}
    assert texts([row], llama) == ["system:S</s>user:Do\n\nthis</s>assistant:7</s>"]


@pytest.mark.parametrize("row", [SHAREGPT_CALL, OPENAI_CALL])
def test_tool_calls_reach_the_row_with_any_template(llama, tmp_path, row):
    able = prepare([row], write_llama(tmp_path, chat_template=TOOL_TEMPLATE))
    assert able.text(0) == '[add]user:Add;assistant:add({"a": 1});tool:2;'
    assert able.results["changed"] == {}
    plain = prepare([row], llama)
    assert 'assistant:{"name": "add", "arguments": {"a": 1}}</s>tool:2' in plain.text(0)
    assert plain.results["changed"] == {"tool_turns_as_text": 1, "tools_omitted": 1}


def two_calls(*ids):
    """The results come in the other order if they name their calls."""
    calls = [{"id": id, "name": "add", "arguments": {"a": "x"}} for id in ids]
    calls = [{"id": call.pop("id"), "function": call} for call in calls]
    results = [{"role": "tool", "content": "R", "tool_call_id": id} for id in ids[::-1]]
    return [TURNS[0], {"role": "assistant", "tool_calls": calls}, *results]


ADD = '{"name": "add", "arguments": {"a": "x"}}'


@pytest.mark.parametrize(
    ("marks", "written"),
    [
        ("", f"{ADD}\n{ADD}"),
        ("<tool_call></tool_call>", "\n".join([f"<tool_call>\n{ADD}\n</tool_call>"] * 2)),
        ("<|tool_call|>", f"<|tool_call|>[{ADD}, {ADD}]"),
        (
            "<|tool_call_start|><|tool_call_end|>",
            '<|tool_call_start|>[add(a="x"), add(a="x")]<|tool_call_end|>',
        ),
    ],
)
def test_skipped_calls_are_written_as_the_model_writes_them(tmp_path, marks, written):
    template = (
        "{% for m in messages if m.role != 'tool' %}{{ m.role }}:{{ m.content }};{% endfor %}"
    )
    model = write_llama(tmp_path, chat_template=f"{template}{{# {marks} #}}")
    # One question holds both results, since many templates insist on alternating roles.
    assert texts([two_calls("a", "b")], model) == [f"user:Hi;assistant:{written};user:R\nR;"]


@pytest.mark.parametrize(("given", "order"), [(("call_a", "call_b"), "21"), ((None, None), "12")])
def test_a_template_that_insists_on_its_own_call_ids_gets_them(tmp_path, given, order):
    template = (
        "{% for m in messages %}{{ m.content }}{{ m.tool_call_id }}{% for c in m.tool_calls %}"
        "{{ raise_exception('9') if c.id | length != 9 }}{{ c.function.arguments.a }}{{ c.id }}"
        "{% endfor %};{% endfor %}"
    )
    rows = prepare([two_calls(*given)], write_llama(tmp_path, chat_template=template))
    assert rows.text(0) == "Hi;xcall00001xcall00002;Rcall0000{};Rcall0000{};".format(*order)
    assert rows.results["changed"] == {"call_ids_replaced": 1}


def test_rendering_equals_apply_chat_template(tmp_path):
    from transformers import PreTrainedTokenizerFast

    folder = write_llama(tmp_path, chat_template="{{ bos_token }}" + TOOL_TEMPLATE)
    tools = OPENAI_CALL["tools"]
    theirs = PreTrainedTokenizerFast.from_pretrained(folder).apply_chat_template(TURNS, tools=tools)
    assert ids(prepare([{"messages": TURNS, "tools": tools}], folder)) == [theirs["input_ids"]]


def test_a_template_that_only_takes_parts(tmp_path):
    template = "{% for m in messages %}{% for p in m.content %}{{ p.text }}{% endfor %}{% endfor %}"
    rows = prepare([TURNS, WITH_IMAGE], write_llama(tmp_path, chat_template=template))
    assert [rows.text(0), rows.text(1)] == ["HiYo", "Hi"]
    assert rows.results["changed"] == {"media_omitted": 1}


def test_a_template_never_sees_todays_date(tmp_path):
    template = "{% if strftime_now is defined %}{{ strftime_now('%d %b %Y') }}{% endif %}" + SAID
    assert texts([TURNS], write_llama(tmp_path, chat_template=template)) == ["01 Jan 2025HiYo"]


def test_template_files_win_over_the_config(tmp_path):
    named = [{"name": name, "template": name + SAID} for name in ("default", "tool_use")]
    folder = write_llama(tmp_path, chat_template=named)
    with_tools = {"messages": TURNS, "tools": OPENAI_CALL["tools"]}
    assert texts([TURNS, with_tools], folder) == ["defaultHiYo", "tool_useHiYo"]
    write(folder / "chat_template.jinja", "file" + SAID)
    assert texts([TURNS], folder) == ["fileHiYo"]
    mine = write(tmp_path / "mine.jinja", "mine" + SAID)
    assert texts([TURNS], folder, chat_template=mine) == ["mineHiYo"]


@pytest.mark.parametrize(
    ("template", "message"),
    [
        ("{{ raise_exception('roles must alternate') }}", "item 0: .*roles must alternate"),
        ("{{ messages.__class__.__mro__ }}", "chat template cannot be used"),
        ("{% for %}", "chat template cannot be used"),
    ],
)
def test_template_failures(tmp_path, template, message):
    with pytest.raises(ToolError, match=message):
        prepare([TURNS], write_llama(tmp_path, chat_template=template))


def test_without_a_template_text_is_the_counted_fallback(tmp_path, caplog):
    base = write_llama(tmp_path, chat_template=None)
    data = [{"messages": TURNS, "text": "plain"}, {"prompt": "1 +", "completion": " 1"}]
    assert texts(data, base) == ["plain", "1 + 1"]
    assert "2 records taken as plain text" in caplog.text
    with pytest.raises(ToolError, match="no chat template and the row has no 'text'"):
        prepare([TURNS], base)
    with pytest.raises(ToolError, match="--as-chat needs a chat template"):
        prepare(["a"], base, as_chat=True)


@pytest.mark.parametrize(
    ("turn", "message"),
    [
        ({"role": "narrator", "content": "x"}, "role 'narrator'"),
        ({"role": "user"}, "message 2 has no content"),
        ({"role": "user", "content": 5}, "neither text nor"),
        ("loose", "message 2 is not an object"),
    ],
)
def test_bad_messages(llama, turn, message):
    with pytest.raises(ToolError, match=message):
        prepare([[TURNS[0], turn]], llama)


def test_conversations_keep_media_for_a_processor():
    batches = list(conversations([WITH_IMAGE, "Hello", "Hello", TURNS], batch_size=2))
    hello = [{"role": "user", "content": [{"type": "text", "text": "Hello"}]}]
    assert [len(batch) for batch in batches] == [2, 1]
    assert batches[0] == [WITH_IMAGE, hello]


def test_columns_templates_and_wrapping(llama):
    row = {"a": "x y", "B": [{"c": "z w"}], "n": 3}
    assert texts([row], llama, text_column="b.0.c") == ["z w"]
    assert texts([row, "line"], llama, template="{a}|{b[0].c}|{n}|{{}}") == ["x y|z w|3|{}", "line"]
    assert texts([row], llama, text_column="a", as_chat=True) == ["user:x y</s>"]
    assert texts([" e\u0301\xa0x "], llama, clean=True) == ["\xe9 x"]
    with pytest.raises(ToolError, match="found no text column among 'a', 'b', 'n'"):
        texts([row], llama)
    with pytest.raises(ToolError, match=r"no column 'a\.__class__'"):
        texts([row], llama, template="{a.__class__}")
    with pytest.raises(UsageError, match="--template"):
        texts([row], llama, template="{a")


KEEP = np.array([0, 1, 1, 1, 0])
CAUSAL = np.tril(np.ones((5, 5), int)) * KEEP
UNMASKED_PAD_ROW = np.vstack([np.ones(5, int), CAUSAL[1:]])


@pytest.mark.parametrize(
    "mask",
    [
        KEEP,
        KEEP.astype(bool),
        KEEP.astype(float),
        KEEP[None],
        KEEP[None, None, None],
        CAUSAL,
        CAUSAL[None, None].astype(bool),
        np.where(CAUSAL, 0.0, -np.inf)[None, None],
        np.where(UNMASKED_PAD_ROW, 0.0, -65504)[None, None],
    ],
)
@pytest.mark.parametrize("batched", [False, True])
def test_masks_of_any_rank_remove_padding(llama, mask, batched):
    if batched and mask is CAUSAL:
        mask = mask[None]
    tokens = [-100, 7, 8, 9, 0]
    row = {"input_ids": [tokens] if batched else tokens, "attention_mask": mask}
    assert ids(prepare([row], llama)) == [[7, 8, 9]]


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ([1, -1], "-1 is negative"),
        ([1, 2.5], "2.5 is not a whole number"),
        ([1, float("nan")], "nan is not a whole number"),
        ([1, 258], "258 is outside the vocabulary of 258"),
        ([1, 2**70], "other than whole numbers"),
        ([1, True], "other than whole numbers"),
        ([1, None], "other than whole numbers"),
        ([1, [2]], "ragged"),
        ({"input_ids": [1, 2], "attention_mask": [1]}, r"shape \[1\] for 2"),
        ({"input_ids": [1, 2], "attention_mask": [1, 2]}, "must hold 0 and 1"),
        ({"input_ids": [1, 2], "token_type_ids": [0]}, "1 token_type_ids for 2"),
    ],
)
def test_bad_ids_are_refused_even_when_not_sampled(llama, row, message):
    with pytest.raises(ToolError, match=f"item 50: .*{message}"):
        prepare([*([n] for n in range(50)), row], llama, samples=1)


NAN = float("nan")


@pytest.mark.parametrize(
    ("row", "expected"),
    [
        ({"instruction": "Hi", "input": NAN, "output": "Yo"}, RENDERED),
        ({"instruction": "Hi", "output": NAN}, "user:Hi</s>"),
        ({"instruction": "", "input": "Hi", "output": "Yo"}, RENDERED),
        ({"sentence1": "", "sentence2": "Hi"}, "Hi"),
        ({"messages": [], "text": "Hi"}, "Hi"),
        ({"messages": NAN, "text": " ", "content": "Hi"}, "Hi"),
        ({"dialogue": "[Amy]: Hi"}, "[Amy]: Hi"),
    ],
)
def test_a_blank_cell_adds_no_text_and_hides_none(llama, row, expected):
    assert texts([row], llama) == [expected]


def test_nan_is_blank_in_a_template(llama):
    rows = [{"a": "Hi", "b": NAN}, {"a": NAN, "b": NAN}]
    assert texts(rows, llama, template="{a}{b}") == ["Hi"]


def test_a_named_column_of_a_table_may_hold_json(llama):
    assert texts([{"log": json.dumps(TURNS)}], llama, text_column="log") == [RENDERED]
    assert ids(prepare([{"input_ids": "[1, 2]"}], llama, text_column="input_ids")) == [[1, 2]]


def test_responses_api_parts_are_text(llama):
    turns = [
        {"role": "user", "content": [{"type": "input_text", "text": "Hi"}]},
        {"role": "assistant", "content": [{"type": "output_text", "text": "Yo"}]},
    ]
    assert texts([turns], llama) == [RENDERED]


@pytest.mark.parametrize(
    ("known", "expected"), [("system", "system:Be"), ("developer", "developer:Be")]
)
def test_a_developer_turn_is_not_skipped(tmp_path, known, expected):
    template = (
        "{% for m in messages if m.role == '"
        + known
        + "' %}{{ m.role }}:{{ m.content }}{% endfor %}"
    )
    chat = [{"role": "developer", "content": "Be"}]
    assert texts([chat], write_llama(tmp_path, chat_template=template)) == [expected]


def test_an_unreadable_chat_template_is_named(llama, tmp_path):
    with pytest.raises(ToolError, match="absent"):
        prepare([TURNS], llama, chat_template=tmp_path / "absent")
    wide = write(tmp_path / "wide.jinja", "{{ messages }}".encode("utf-16"))
    with pytest.raises(ToolError, match=r"wide\.jinja is not UTF-8"):
        prepare([TURNS], llama, chat_template=wide)
