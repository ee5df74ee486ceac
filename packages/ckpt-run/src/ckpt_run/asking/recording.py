"""The command that a manifest records: what was asked, without a private value or a file's name."""

from collections.abc import Iterator, Sequence
from pathlib import PurePath
from typing import Any

from ckpt_run.asking.flags import Option, Request
from manifest_common.manifest import Input, Word

_FORMATS = (".mlpackage", ".jsonl", ".npz", ".txt")  # an output's ending chooses among these


def recorded_command(asked: Request, inputs: Sequence[Input]) -> list[Word]:
    """Its arguments, then the flags that do not have their default, then its outputs."""
    arguments: list[Word] = []
    flags: list[Word] = []
    outputs: list[Word] = []
    for option, value in asked.options_and_values():
        flag = option.flag
        if flag.role:
            for index, item in enumerate(inputs):
                if item.role != flag.role:
                    continue
                if flag.argument:
                    arguments.append(index)
                else:
                    flags += [option.name, index]
                if flag.pinned_by and item.hub_id and item.revision:
                    flags += [flag.pinned_by, item.revision]
        elif flag.stand_in and value is not None:
            ending = PurePath(value).suffix.lower()
            outputs += [option.name, flag.stand_in + (ending if ending in _FORMATS else "")]
        elif flag.recorded and value != option.default and value is not None:
            flags += _words(option, value)
    return [*asked.command, *arguments, *flags, *outputs]


def _words(option: Option, value: Any) -> Iterator[Word]:
    if isinstance(value, bool):
        yield option.name
        return
    values = [value] if isinstance(value, str | int | float) else list(value)
    if not (option.flag.public or option.choices or option.only_type in (int, float)):
        yield from (option.name, None)
    elif option.flag.parse:
        yield from (option.name, ",".join(map(str, values)))
    else:
        for item in values:
            yield from (option.name, str(item))
