"""The program that runs chat templates: a request a line on stdin, an answer a line on stdout.

A template is a stranger's code, and Jinja's sandbox bounds neither its time nor its memory, so it
gets a process of its own. The environment is that of transformers' `apply_chat_template`, which
takes ten times as long to import.
"""

import contextlib
import datetime
import functools
import json
import resource
import signal
import sys
from typing import Any, NoReturn

import jinja2
from jinja2.exceptions import SecurityError
from jinja2.ext import Extension, loopcontrols
from jinja2.sandbox import ImmutableSandboxedEnvironment

_DATE = datetime.datetime(2025, 1, 1)


class _Generation(Extension):
    """`{% generation %}` marks the assistant's text for training, and prints it."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: jinja2.parser.Parser) -> jinja2.nodes.Node:
        next(parser.stream)
        return jinja2.nodes.Scope(parser.parse_statements(("name:endgeneration",), True))


class _Namespace(jinja2.utils.Namespace):
    """Python looks up attributes such as `__html__` by itself, behind the sandbox's back."""

    def __init__(self, /, *args: Any, **kwargs: Any) -> None:
        super().__init__()
        for name, value in dict(*args, **kwargs).items():
            self[name] = value

    def __setitem__(self, name: str, value: Any) -> None:
        if str(name).startswith("_"):
            raise SecurityError(f"a namespace cannot hold {name!r}")
        super().__setitem__(name, value)


class _Dict:
    """`dict` without its unbound methods, which would change a value that the sandbox guards."""

    __call__: Any = staticmethod(dict)
    fromkeys = staticmethod(dict.fromkeys)


def _raise(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


def _to_json(
    value: Any,
    ensure_ascii: bool = False,
    indent: Any = None,
    separators: Any = None,
    sort_keys: bool = False,
) -> str:
    return json.dumps(
        value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys
    )


@functools.lru_cache(maxsize=8)
def _compile(source: str, today: bool) -> jinja2.Template:
    def strftime_now(format: str) -> str:
        return (datetime.datetime.now() if today else _DATE).strftime(format)

    environment = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[_Generation, loopcontrols]
    )
    environment.filters["tojson"] = _to_json
    environment.globals.update(
        raise_exception=_raise, strftime_now=strftime_now, dict=_Dict(), namespace=_Namespace
    )
    return environment.from_string(source)


def _limit(seconds: float, memory: int) -> None:
    signal.signal(signal.SIGPROF, signal.SIG_DFL)
    signal.setitimer(signal.ITIMER_PROF, seconds)  # unhandled, so it ends even a loop in C
    with contextlib.suppress(ValueError, OSError):  # a lower limit is in force, or none can be
        resource.setrlimit(resource.RLIMIT_AS, (memory, resource.getrlimit(resource.RLIMIT_AS)[1]))


def _answer(request: dict[str, Any]) -> tuple[str, str]:
    _limit(request["seconds"], request["memory"])
    try:
        text = _compile(request["source"], request["today"]).render(request["variables"])
    except (jinja2.TemplateSyntaxError, SecurityError) as error:
        return "broken", str(error)[:500]
    except (MemoryError, RecursionError):
        return "over", ""
    except Exception as error:  # a template can raise anything
        return "rejected", str(error)[:500]
    return ("text", text) if len(text) <= request["characters"] else ("over", "")


if __name__ == "__main__":
    for line in sys.stdin.buffer:
        print(json.dumps(_answer(json.loads(line))), flush=True)
