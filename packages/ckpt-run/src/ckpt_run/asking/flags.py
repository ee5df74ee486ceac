"""Declaring options as the fields of a dataclass, each annotated with its `Flag`.

The command line, the Python function's arguments, the checks of single values and the command in
a manifest all follow from those fields.
"""

import inspect
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, is_dataclass
from functools import cache, wraps
from types import UnionType
from typing import (
    Any,
    ClassVar,
    Literal,
    ParamSpec,
    TypeVar,
    Union,
    get_args,
    get_origin,
    get_type_hints,
)

from ckpt_run.limits import Limit, TotalLimits
from manifest_common.artifacts.inputs import one_stdin
from manifest_common.disk.files import StrPath
from manifest_common.errors import UsageError

P = ParamSpec("P")
Asked = TypeVar("Asked")
Result = TypeVar("Result")


@dataclass(frozen=True)
class Flag:
    """An option's face on the command line. Its name, type and default are those of its field."""

    help: str
    metavar: str | None = None
    names: tuple[str, ...] = ()  # where the field's name does not give the flag
    argument: bool = False
    least: float = -math.inf
    most: float = math.inf
    liftable: bool = False  # it is a limit, which `inf` lifts
    parse: Callable[[str], object] | None = None  # a repeated flag's texts come joined by commas

    # What a manifest's command shows of it. Text is taken to be private, and numbers are not.
    public: bool = False
    recorded: bool = True  # False for what does not shape the result, such as the device
    role: str | None = None  # it names the manifest's inputs of this role
    pinned_by: str | None = None  # the flag that takes that input's commit on the Hub
    stand_in: str | None = None  # it names an output, which the command calls this


@dataclass(frozen=True)
class Option:
    """A field or a parameter that has a `Flag`. `types` are the members of its union."""

    field: str
    flag: Flag
    types: tuple[Any, ...]
    default: Any

    @property
    def name(self) -> str:
        if self.flag.names:
            return self.flag.names[0]
        negation = "no-" if self.default is True else ""
        return f"--{negation}{self.field.replace('_', '-')}"

    @property
    def only_type(self) -> Any:
        """Its type, None aside, or `str` if it has several."""
        types = [kind for kind in self.types if kind is not type(None)]
        return types[0] if len(types) == 1 else str

    @property
    def choices(self) -> tuple[str, ...]:
        return get_args(self.only_type) if get_origin(self.only_type) is Literal else ()

    @property
    def is_list(self) -> bool:
        return any(get_origin(kind) is Sequence for kind in self.types)

    def in_plain_types(self, value: Any) -> Any:
        """A program may pass numpy's numbers and arrays, or a count such as 350e6."""
        if hasattr(value, "tolist") and not self.flag.role:
            value = value.tolist()
        if self.only_type is int and isinstance(value, float) and value.is_integer():
            return int(value)
        return value

    def check(self, value: Any) -> None:
        if value is None and type(None) in self.types:
            return
        if self.choices and value not in self.choices:
            raise UsageError(f"{self.name} must be one of {', '.join(self.choices)}, not {value!r}")
        if self.only_type in (int, float) and not self._is_in_range(value):
            raise UsageError(f"{self.name} must be {self._range_in_words()}, not {value!r}")

    def _is_in_range(self, value: Any) -> bool:
        if not isinstance(value, int if self.only_type is int else int | float):
            return False
        if abs(value) == math.inf and not self.flag.liftable:
            return False
        return self.flag.least <= value <= self.flag.most

    def _range_in_words(self) -> str:
        noun = "a whole number" if self.only_type is int else "a number"
        least, most = self.flag.least, self.flag.most
        if math.isfinite(least) and math.isfinite(most):
            return f"{noun} from {least:,} to {most:,}"
        if math.isfinite(least):
            return f"{noun} of at least {least:,}"
        return f"{noun} of at most {most:,}" if math.isfinite(most) else noun


@dataclass(frozen=True)
class Group:
    """A field or a parameter that is itself a dataclass of options."""

    field: str
    type: type


@cache
def declared(owner: Callable[..., object]) -> list[Option | Group]:
    """The options of a dataclass or a function, in the order of its arguments."""
    hints = get_type_hints(owner, include_extras=True)
    found: list[Option | Group] = []
    for name, parameter in inspect.signature(owner).parameters.items():
        hint = hints[name]
        if is_dataclass(hint):
            found.append(Group(name, hint))  # type: ignore[arg-type]
            continue
        kind, flag = get_args(hint)
        types = get_args(kind) if get_origin(kind) in (Union, UnionType) else (kind,)
        found.append(Option(name, flag, types, parameter.default))
    return found


class Flags:
    """The base of a dataclass of options. Making one refuses a value that its flag rules out."""

    def __post_init__(self) -> None:
        owner: type = type(self)
        for item in declared(owner):
            value = getattr(self, item.field)
            if isinstance(item, Option):
                value = item.in_plain_types(value)
                item.check(value)
            elif value is None:  # a group that is left to its defaults
                value = item.type()
            object.__setattr__(self, item.field, value)

    def options_and_values(self) -> Iterator[tuple[Option, Any]]:
        """Those of its groups too."""
        owner: type = type(self)
        for item in declared(owner):
            value = getattr(self, item.field)
            if isinstance(item, Group):
                yield from value.options_and_values()
            else:
                yield item, value

    def changed(self, *fields: str) -> list[str]:
        """The flags of those among these fields that do not have their default."""
        return [
            option.name
            for option, value in self.options_and_values()
            if option.field in fields and value != option.default
        ]

    def refuse(self, *fields: str, because: str) -> None:
        """Refuse the first of these options that is set, since it could have no effect."""
        if given := self.changed(*fields):
            raise UsageError(f"{given[0]} {because}")


class Request(Flags):
    """All the arguments of one command."""

    command: ClassVar[tuple[str, str]]

    def __post_init__(self) -> None:
        super().__post_init__()
        inputs: list[object] = []
        for option, value in self.options_and_values():
            if option.flag.role:
                inputs += value if isinstance(value, list | tuple) else [value]
        one_stdin(*inputs)


class Writing(Request):
    """The request of a command that writes a model. A subclass declares the fields that it has."""

    extra: ClassVar[str] = "run"  # of its tool, which brings what the total needs

    output: StrPath | None  # None is for a dry run
    force: bool
    max_total_kl: Limit = None
    min_total_cosine: Limit = None
    original: StrPath | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        _ = self.limits  # refuses a malformed one

    @property
    def limits(self) -> TotalLimits:
        return TotalLimits.parse(self.max_total_kl, self.min_total_cosine)

    @property
    def destination(self) -> StrPath:
        if self.output is None:
            raise UsageError("give the path to write with -o, or pass --dry-run")
        return self.output

    def without_output(self) -> dict[str, Any]:
        """The arguments for a dry run."""
        return {name: value for name, value in vars(self).items() if name != "output"}


def takes(
    request: Callable[P, Asked],
) -> Callable[[Callable[[Asked], Result]], Callable[P, Result]]:
    """Have a function of one request be called with that request's own arguments."""

    def decorate(run: Callable[[Asked], Result]) -> Callable[P, Result]:
        @wraps(run)
        def call(*args: P.args, **kwargs: P.kwargs) -> Result:
            return run(request(*args, **kwargs))

        shown = inspect.signature(request).replace(return_annotation=run.__annotations__["return"])
        call.__signature__ = shown  # type: ignore[attr-defined]
        return call

    return decorate
