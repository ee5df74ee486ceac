"""Read the tool calls in an answer's text, in any of the forms that chat templates write."""

import ast
import json
import re
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from importlib.util import find_spec
from typing import Any

_NAME_KEYS = ("name", "tool_name")
_ARGUMENT_KEYS = ("arguments", "parameters")
CALL_KEYS = frozenset({*_NAME_KEYS, *_ARGUMENT_KEYS, "id", "tool_call_id", "type", "function"})
# Such as <tool_call>, </function> and [TOOL_CALLS]. An app finds the calls by them.
CALL_TAG = re.compile(
    r"<[^<>\s=]{0,20}(?:call|tool|function|python_tag)[^<>\s=]{0,20}>|\[TOOL_CALLS\]"
)

_NAME = r"([\w.-]+)"
_BAR, _SPACE = "\N{FULLWIDTH VERTICAL LINE}", "\N{LOWER ONE EIGHTH BLOCK}"
_DEEPSEEK_SEPARATOR = f"<{_BAR}tool{_SPACE}sep{_BAR}>"
# A name, and then its arguments as JSON.
_HEADERS = re.compile(
    "|".join(
        [
            rf"\[TOOL_CALLS\]{_NAME}(?:\[CALL_ID\]\w*)?(?:\[ARGS\])?",  # Mistral
            rf"<function={_NAME}>",  # Llama 3.1
            rf"to=functions\.{_NAME}[^{{]{{0,80}}<\|message\|>",  # gpt-oss
            rf"{_DEEPSEEK_SEPARATOR}{_NAME}\s*```json",  # DeepSeek V3
            rf">(?!function<){_NAME}{_DEEPSEEK_SEPARATOR}",  # DeepSeek V3.1
            rf"functions\.{_NAME}:\d+\s*<\|tool_call_argument_begin\|>",  # Kimi
        ]
    )
)
# A call's name and body, and each argument's name and value in the body.
_TAGGED = [
    (rf"<function={_NAME}>(.*?)</function>", r"<parameter=([^>]+)>(.*?)</parameter>"),  # Qwen
    (rf'<invoke name="{_NAME}">(.*?)</invoke>', r'<parameter name="([^"]+)">(.*?)</parameter>'),
    (
        rf"<tool_call>{_NAME}\s*((?:<arg_key>.*?)?)</tool_call>",  # GLM
        r"<arg_key>(.*?)</arg_key>\s*<arg_value>(.*?)</arg_value>",
    ),
]
_TAG_OR_NAME = re.compile(rf"<[^<>]*>|\[TOOL_CALLS\]|{_NAME}")
_GEMMA_CALL = re.compile(rf">call:{_NAME}(\{{.*?\}})<(?:end_function_call|tool_call\|)>", re.DOTALL)
_GEMMA_QUOTE = re.compile(r'<escape>|<\|"\|>')
_JSON_WORDS = {"true": True, "false": False, "null": None}
_PYTHON_WORDS = {"True": True, "False": False, "None": None}

Found = Iterator[tuple[Any, Any]]  # names and arguments
Form = Callable[[str], Found]
Call = tuple[str, dict[str, Any]]
_BROKEN = None, None  # found where a call should be


@dataclass(frozen=True, order=True)
class ToolCall:
    name: str
    arguments: str
    """As JSON in one spelling, so that calls are equal if their values are."""


def parse_calls(text: str, response_template: Mapping[str, Any] | None = None) -> list[ToolCall]:
    """The well-formed calls. A tokenizer's own `response_template` reads them, if it has one."""
    for form in _any_form(response_template):
        if calls := list(filter(None, map(_well_formed, form(text)))):
            return list(map(_comparable, calls))
    return []


def read_section(
    section: str,
    format: str,
    *,
    text_arguments: Collection[tuple[str, str]] = (),
    response_template: Mapping[str, Any] | None = None,
) -> list[Call]:
    """The calls between a pair of marks, as they were written, or none if any is broken.

    A format that `FORMATS` lacks is tried in every way. `text_arguments` names, by tool and key,
    those that stay text in a format that has no quotation marks.
    """
    if format == "xml":
        forms: list[Form] = [partial(_in_tags, text_arguments=text_arguments)]
    else:
        forms = [FORMATS[format]] if format in FORMATS else _any_form(response_template)
    for form in forms:
        if found := list(map(_well_formed, form(section))):
            return [] if None in found else list(filter(None, found))
    return []


def _any_form(response_template: Mapping[str, Any] | None) -> list[Form]:
    # Bare JSON is last, since the arguments of another form may look like a call.
    forms: list[Form] = [_after_headers, _in_tags, _gemma, _python, _objects]
    if response_template and find_spec("transformers"):
        forms.insert(0, partial(_declared, template=response_template))
    return forms


def _well_formed(found: tuple[Any, Any]) -> Call | None:
    name, given = found
    arguments = _value(given) if isinstance(given, str) else given
    if not (isinstance(name, str) and isinstance(arguments, dict)):
        return None
    try:  # Python also reads NaN, sets and half a surrogate pair
        as_json = json.dumps([name, arguments], allow_nan=False, ensure_ascii=False).encode()
    except (ValueError, TypeError, RecursionError):
        return None
    return name, json.loads(as_json)[1]


def _comparable(call: Call) -> ToolCall:
    # Through text, where 2.0 becomes 2 and true stays apart from 1.
    plain = json.loads(json.dumps(call[1]), parse_float=_number)
    return ToolCall(call[0], json.dumps(plain, ensure_ascii=False, sort_keys=True))


def _number(text: str) -> float:
    number = float(text)
    return int(number) if number.is_integer() else number


def _value(text: str) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        return text


def _json_at(text: str, start: int) -> tuple[Any, int]:
    """The value that begins there and its end, or None and the next place."""
    try:
        return json.JSONDecoder().raw_decode(text, start)
    except (ValueError, RecursionError):
        return None, start + 1


def _declared(text: str, template: Mapping[str, Any]) -> Found:
    from transformers.utils.chat_parsing import parse_response

    try:
        message = parse_response(text, dict(template), prefix="")
    except (ValueError, KeyError, TypeError, SyntaxError):  # a model may write anything
        return
    for call in message.get("tool_calls") or ():
        yield from _from_object(call, tagged=True)


def _after_headers(text: str) -> Found:
    for header in _HEADERS.finditer(text):
        name = next(filter(None, header.groups()))
        yield name, _json_at(text[header.end() :].lstrip(), 0)[0]


def _named(text: str) -> Found:
    """A name and then an object, again and again, with any tags around them."""
    place = 0
    while word := next((w for w in _TAG_OR_NAME.finditer(text, place) if w[1]), None):
        if (start := text.find("{", word.end())) < 0:
            yield _BROKEN
            return
        arguments, place = _json_at(text, start)
        yield word[1], arguments


def _in_tags(text: str, text_arguments: Collection[tuple[str, str]] = ()) -> Found:
    for call, argument in _TAGGED:
        for name, body in re.findall(call, text, re.DOTALL):
            arguments = {}
            for key, written in re.findall(argument, body, re.DOTALL):
                value = written.removeprefix("\n").removesuffix("\n")
                if (name, key) not in text_arguments:
                    value = _PYTHON_WORDS.get(value, _value(value))
                arguments[key] = value
            left_over = re.sub(argument, "", body, flags=re.DOTALL).strip()
            yield _BROKEN if left_over else (name, arguments)


def _gemma(text: str) -> Found:
    """JSON with bare keys, and a token for a quotation mark."""
    for name, body in _GEMMA_CALL.findall(text):
        parts = _GEMMA_QUOTE.split(body)
        parts[::2] = [re.sub(r"([\w.-]+)\s*:", r'"\1":', part) for part in parts[::2]]
        parts[1::2] = map(json.dumps, parts[1::2])
        yield name, "".join(parts)


def _objects(text: str) -> Found:
    place, tagged = 0, bool(CALL_TAG.search(text))
    while (start := text.find("{", place)) >= 0:
        value, place = _json_at(text, start)
        listed = value.get("tool_calls") if isinstance(value, dict) else None
        for item in listed if isinstance(listed, list) else [value]:
            yield from _from_object(item, tagged)


def _from_object(value: Any, tagged: bool) -> Found:
    """Outside a call's tags, an object with just a name is data."""
    if isinstance(value, dict) and isinstance(value.get("function"), dict):
        value, tagged = value["function"], True
    if isinstance(value, dict) and value.keys() <= CALL_KEYS:
        name = next((value[key] for key in _NAME_KEYS if key in value), None)
        absent: Any = {} if tagged else None
        yield name, next((value[key] for key in _ARGUMENT_KEYS if key in value), absent)
    else:
        yield _BROKEN


def _python(text: str) -> Found:
    """`[f(a=1), g()]` as the whole text, or such calls between tags. Nothing is evaluated."""
    parts = CALL_TAG.split(text)
    for part in parts[1:] or parts:
        try:
            statements = ast.parse(part.strip()).body
            nodes = [line.value if isinstance(line, ast.Expr) else line for line in statements]
            if len(nodes) == 1 and isinstance(nodes[0], ast.List):
                nodes = [*nodes[0].elts]
            elif len(parts) == 1:
                return  # a bare f(a=1) is as likely an answer about code
            found = [_python_call(node) for node in nodes]
        except (SyntaxError, ValueError, TypeError, RecursionError, MemoryError):
            continue
        yield from found


def _python_call(node: ast.AST) -> tuple[str, dict[str | None, Any]]:
    if not isinstance(node, ast.Call) or node.args or not all(k.arg for k in node.keywords):
        raise ValueError("not a call by keywords")
    words = _JsonWords()
    arguments = {given.arg: ast.literal_eval(words.visit(given.value)) for given in node.keywords}
    return ast.unparse(node.func), arguments


class _JsonWords(ast.NodeTransformer):
    def visit_Name(self, node: ast.Name) -> ast.expr:
        return ast.Constant(_JSON_WORDS[node.id]) if node.id in _JSON_WORDS else node


# By the names in a bundle's metadata. Its Swift package reads these too.
FORMATS: Mapping[str, Form] = {
    "xml": _in_tags,
    "gemma": _gemma,
    "json": _objects,
    "python": _python,
    "named": _named,
}
