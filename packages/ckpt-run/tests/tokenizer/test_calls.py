import pytest

from ckpt_run.tokenizer.calls import ToolCall, parse_calls

ARGUMENTS = '{"port": "Málaga", "days": 2}'
CALL = f'{{"name": "tide", "arguments": {ARGUMENTS}}}'
TIDE = ToolCall("tide", '{"days": 2, "port": "Málaga"}')


def deepseek(text):
    return text.replace("|", "\N{FULLWIDTH VERTICAL LINE}").replace("_", "\u2581")


@pytest.mark.parametrize(
    "text",
    [
        f"Let me look {{now}}.\n<tool_call>\n{CALL}\n</tool_call>",
        '<tool_call>{"arguments":{"days":2.0,"port":"M\\u00e1laga"},"name":"tide"}</tool_call>',
        '<|tool_call|>[{"name": "tide", "arguments": "{\\"port\\": \\"Málaga\\", \\"days\\": 2}"}]',
        f'<|python_tag|>{{"type": "function", "name": "tide", "parameters": {ARGUMENTS}}}',
        f'{{"tool_calls": [{{"id": "a", "type": "function", "function": {CALL}}}]}}',
        f'[TOOL_CALLS] [{CALL[:-1]}, "id": "call00001"}}]',
        f"[TOOL_CALLS]tide[CALL_ID]call00001[ARGS]{ARGUMENTS}",
        f"<function=tide>{ARGUMENTS}</function>",
        f" to=functions.tide<|channel|>commentary json<|message|>{ARGUMENTS}",
        deepseek(f"<|tool_call_begin|>function<|tool_sep|>tide\n```json\n{ARGUMENTS}\n```"),
        deepseek(f"<|tool_call_begin|>tide<|tool_sep|>{ARGUMENTS}<|tool_call_end|>"),
        f"<|tool_call_begin|>functions.tide:0<|tool_call_argument_begin|>{ARGUMENTS}",
        "<tool_call>\n<function=tide>\n<parameter=port>\nMálaga\n</parameter>\n"
        "<parameter=days>\n2\n</parameter>\n</function>\n</tool_call>",
        '<invoke name="tide"><parameter name="port">Málaga</parameter>'
        '<parameter name="days">2</parameter></invoke>',
        "<tool_call>tide\n<arg_key>port</arg_key>\n<arg_value>Málaga</arg_value>\n"
        "<arg_key>days</arg_key>\n<arg_value>2</arg_value>\n</tool_call>",
        "<start_function_call>call:tide{days:2,port:<escape>Málaga<escape>}<end_function_call>",
        '<|tool_call>call:tide{days:2,port:<|"|>Málaga<|"|>}<tool_call|>',
        "<|tool_call_start|>[tide(port='Málaga', days=2)]<|tool_call_end|>Looking.",
        '[tide(days=2, port="Málaga")]',
    ],
)
def test_each_form_gives_the_same_call(text):
    assert parse_calls(text) == [TIDE]


def test_several_calls_and_one_with_no_arguments():
    text = f'<tool_call>{CALL}</tool_call><tool_call>{{"name": "now"}}</tool_call>'
    assert parse_calls(text) == [TIDE, ToolCall("now", "{}")]


def test_values_keep_their_types():
    values = ("1", "true", '"1"', "[1]", "1.5")
    calls = {parse_calls(f'{{"name": "f", "arguments": {{"a": {v}}}}}')[0] for v in values}
    assert len(calls) == len(values)
    assert parse_calls("[f(a=true, b=None)]") == parse_calls("[f(b=null, a=True)]") != []


@pytest.mark.parametrize(
    "text",
    [
        '{"name": "Ann"}',
        '{"name": "Ann", "arguments": {}, "age": 3}',
        f"<tool_call>{CALL[:-1]}</tool_call>",
        '<tool_call>{"name": "tide", "arguments": "Málaga"}</tool_call>',
        "print(end='')",
        "[f(a=open('x'))]",
        "[1, 2]",
        "\0",
        "[" * 5000,
        "",
    ],
    ids=lambda text: repr(text[:20]),
)
def test_data_and_broken_calls_are_no_calls(text):
    assert parse_calls(text) == []


def test_a_tokenizer_may_declare_its_own_form():
    function = {"name": "{name}", "arguments": "{content}"}
    field = {
        "open_pattern": r"@(?P<name>\w+)",
        "close": "@end",
        "repeats": True,
        "content": "json",
        "transform": {"type": "function", "function": function},
    }
    template = {"start_anchor": "assistant:", "fields": {"tool_calls": field}}
    assert parse_calls(f"@tide{ARGUMENTS}@end") == []
    assert parse_calls(f"@tide{ARGUMENTS}@end", template) == [TIDE]
    assert parse_calls("@tide{]@end", template) == []
