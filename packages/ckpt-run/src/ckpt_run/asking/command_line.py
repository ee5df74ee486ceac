"""A Typer command from a function whose parameters are declared options, or dataclasses of them."""

import inspect
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Annotated, Any

import typer

from ckpt_run.asking.flags import Group, Option, declared
from manifest_common.errors import UsageError
from manifest_common.manifest import Check, CheckFailed
from manifest_common.terminal import command, console

Function = Callable[..., None]
_REQUIRED = inspect.Parameter.empty


def subcommand(app: typer.Typer, *examples: str) -> Callable[[Function], Function]:
    def register(function: Function) -> Function:
        def call(**given: Any) -> None:
            function(**_arguments(function, given))

        parameters = [_parameter(option) for option in _flattened(function)]
        call.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
        call.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
        name = function.__name__.rstrip("_")
        app.command(name, help=inspect.getdoc(function), epilog=command.examples(*examples))(call)
        return function

    return register


def passing_on(app: typer.Typer, name: str, *examples: str) -> Callable[[Function], Function]:
    """A subcommand whose function gets its arguments unread, for another program."""

    def register(function: Function) -> Function:
        def call(context: typer.Context) -> None:
            if len(context.args) < 2:
                raise UsageError(f"{name} needs arguments, as in: {examples[0]}")
            function(context.args)

        app.command(
            name,
            help=inspect.getdoc(function),
            epilog=command.examples(*examples),
            context_settings={"allow_extra_args": True, "ignore_unknown_options": True},
        )(call)
        return function

    return register


def bar(items: Iterable[Any], description: str, total: float | None) -> Iterable[Any]:
    from rich.console import Console
    from rich.progress import track

    return track(items, description, total, console=Console(stderr=True), transient=True)


def require_passed(checks: Iterable[Check]) -> None:
    if failed := [f"{c.name} is {console.format_check(c)}" for c in checks if not c.passed]:
        raise CheckFailed(f"check failed: {', '.join(failed)}")


def _flattened(owner: Callable[..., object]) -> Iterator[Option]:
    for item in declared(owner):
        if isinstance(item, Group):
            yield from _flattened(item.type)
        else:
            yield item


def _parameter(option: Option) -> inspect.Parameter:
    flag, default = option.flag, option.default
    kind: Any = str
    if option.is_list or _is_one_file(option):
        kind = list[str]
        default = default or None
    elif not flag.parse and (option.choices or option.only_type in (bool, int, float)):
        kind = option.only_type
    if kind is bool:
        default = False  # the flag is absent, whichever way it is named
    if default is _REQUIRED and type(None) in option.types:
        default = None
    if flag.argument:
        face = typer.Argument(metavar=flag.metavar, help=flag.help)
    else:
        face = typer.Option(option.name, *flag.names[1:], metavar=flag.metavar, help=flag.help)
    annotation = Annotated[kind | None, face] if default is None else Annotated[kind, face]
    keyword = inspect.Parameter.KEYWORD_ONLY
    return inspect.Parameter(option.field, keyword, default=default, annotation=annotation)


def _is_one_file(option: Option) -> bool:
    """Such a flag is read as a list, so that a second file is refused and not dropped."""
    return bool(option.flag.role) and not (option.flag.argument or option.is_list)


def _arguments(owner: Callable[..., object], given: Mapping[str, Any]) -> dict[str, Any]:
    arguments = {}
    for item in declared(owner):
        if isinstance(item, Group):
            arguments[item.field] = item.type(**_arguments(item.type, given))
        else:
            arguments[item.field] = _value(item, given[item.field])
    return arguments


def _value(option: Option, typed: Any) -> Any:
    if typed is None:
        return None if option.default is _REQUIRED else option.default
    if option.default is True:
        return not typed
    if _is_one_file(option):
        if len(typed) > 1:
            raise UsageError(f"give {option.name} once; join the files, or run this for each")
        return typed[0]
    if option.flag.parse:
        value = option.flag.parse(",".join(typed) if option.is_list else typed)
    else:
        value = tuple(typed) if option.is_list else typed
    option.check(value)
    return value
