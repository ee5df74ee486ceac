"""The commands that made an artifact, rebuilt from its lineage. They name no folder of anyone's."""

import shlex
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import PurePath
from typing import Any

from manifest_common.artifacts.rows import OWN_ROWS
from manifest_common.manifest import Check, Input, Manifest, plain
from manifest_common.terminal.console import printable


@dataclass(frozen=True)
class Step:
    """What a tool is about to publish: the parts of its manifest that are known before the hash."""

    tool: str
    inputs: Sequence[Input]
    options: Mapping[str, Any]
    results: Mapping[str, Any]
    checks: Sequence[Check] = ()


@dataclass(frozen=True)
class _Command:
    """`sign` is an option or a role that only this command of its tool records."""

    tool: str
    verb: str
    output: str
    sign: str | None = None
    defaults: Mapping[str, Any] = field(default_factory=dict)
    calibration: str = "calib"  # the flag of its rows


_COMMANDS = (
    _Command(
        "calib-data",
        "build",
        "rows.jsonl",
        defaults={
            "text_unit": "line",
            "split": "train",
            "holdout": 0,
            "min_length": 1,
            "bos": "row",
            "order": "read",
        },
    ),
    _Command("ckpt-run", "merge", "merged", "adapter"),
    _Command("ckpt-run", "sample", "rows.jsonl"),
    _Command("ckpt-prune", "vocab", "cut", "max_tokens", calibration="keep"),
    _Command("ckpt-prune", "prune", "pruned", defaults={"dtype": "float32"}),
    _Command(
        "torchao-ckpt",
        "quantize",
        "quantized",
        "type",
        {"profile": "core", "int4_layout": "portable"},
    ),
    _Command("torchao-ckpt", "dequantize", "dequantized"),
    _Command(
        "coreml-export-llm",
        "export",
        "bundle",
        "interface",
        {"interface": "stateful", "runtime": "coreml", "logits": "all"},
    ),
    _Command("coreml-export-llm", "compile", ""),
    _Command(
        "coreml-w8a8",
        "quantize",
        "w8a8",
        "recipe",
        {
            "recipe": "smooth",
            "activations": "uint8",
            "embeddings": "auto",
            "metric": "auto",
            "max_kl": 0.02,
            "min_cosine": 0.997,
            "min_int8_share": 0.5,
            "output_pairs": "auto",
            "rotation": "auto",
        },
    ),
    _Command("coreml-w8a8", "convert", "encoder"),
)
_DEFAULTS = {"seed": 0, "max_shard_size": 5 * 10**9, "max_total_kl": 0.5, "min_total_cosine": 0.95}
_OF_THE_MACHINE = ("device", "backend", "compute_units", "compile", "zip")
_ON_BY_DEFAULT = ("verify", "repair")
_REPEATED = ("include", "exclude", "skip")
_ARGUMENTS = ("model", "adapter", "author", "source")
_INPUT_FLAGS = {"evaluation": "data", "excluded": "exclude"}
_LIMITS = {"bytes": "max_bytes", "total_kl": "max_total_kl", "total_cosine": "min_total_cosine"}


def commands(step: Step) -> list[str]:
    """Shell lines, earliest first. Outputs get plain names, and other files their last part."""
    script = _Script()
    script.add(step)
    return script.lines


class _Script:
    def __init__(self) -> None:
        self.lines: list[str] = []
        self._names: dict[str, str] = {}
        self._taken: Counter[str] = Counter()

    def add(self, step: Step | Manifest) -> str:
        """Append a step after those that it needs, and return the name of its output."""
        tool = step.tool if isinstance(step, Step) else step.tool.name
        signs = {None, *step.options, *(item.role for item in step.inputs)}
        command = next((c for c in _COMMANDS if c.tool == tool and c.sign in signs), None)
        given = [(item.role, self._name(item)) for item in step.inputs if item.role != OWN_ROWS]
        if command is None:
            name = self._unique("model")
            self.lines.append(printable(f"# {name} was made by {tool}"))
            return name
        arguments = [name for role, name in given if role in _ARGUMENTS]
        if not command.output:  # it works in place
            return arguments[0] if arguments else "bundle"
        words = [tool, command.verb, *arguments]
        flags = {**_INPUT_FLAGS, "calibration": command.calibration}
        for role, name in given:
            words += [] if role in _ARGUMENTS else _flag(flags.get(role, role), name)
        first = next((i for i in step.inputs if i.role in (*_ARGUMENTS[:3], "tokenizer")), None)
        words += _flag("revision", first.revision) if first and first.hub_id else []
        for base in (item for item in step.inputs if item.role == "base" and item.hub_id):
            words += _flag("base_revision", base.revision)
        words += _options(step, {**_DEFAULTS, **command.defaults})
        packaged = isinstance(step, Manifest) and step.kind == "mlpackage"
        name = self._unique(command.output + ".mlpackage" * packaged)
        if step.results.get("part") == "holdout":
            words += ["-o", self._unique(command.output), "--holdout-output", name]
        else:
            words += ["-o", name]
            if step.options.get("holdout"):
                words += ["--holdout-output", self._unique("held-out.jsonl")]
        self.lines.append(" ".join(map(_quote, words)))
        return name

    def _name(self, item: Input) -> str:
        if item.hub_id:
            return item.hub_id
        if item.path and item.path.name == "tokenizer" and str(item.path.parent) in self._names:
            return self._names[str(item.path.parent)]  # a bundle's, which --tokenizer takes whole
        key = str(item.path or item.sha256)
        if key not in self._names:
            if item.manifest:
                self._names[key] = self.add(item.manifest)
            else:
                name = item.path.name if item.path else f"piped-{item.role}.jsonl"
                self._names[key] = "./" * name.startswith("-") + self._unique(name)
        return self._names[key]

    def _unique(self, name: str) -> str:
        self._taken[name] += 1
        stem, dot, suffix = name.partition(".")
        return name if self._taken[name] == 1 else f"{stem}-{self._taken[name]}{dot}{suffix}"


def _options(step: Step | Manifest, defaults: Mapping[str, Any]) -> Iterator[str]:
    options = plain(step.options)
    # Not every tool records its limits as options, but its checks have them.
    limits = {_LIMITS[check.name]: check.limit for check in step.checks if check.name in _LIMITS}
    total = step.results.get("total") or {}
    for figure, key in (("kl", "max_total_kl"), ("cosine", "min_total_cosine")):
        if figure in total:
            options[key] = limits.get(key, "none")
            break
    options["max_bytes"] = options.get("max_bytes") or limits.get("max_bytes")
    left_out = (*_OF_THE_MACHINE, *(step.results.get("defaulted") or ()))
    for key, value in options.items():
        if key in _ON_BY_DEFAULT:
            yield from [] if value else [f"--no-{key}"]
        elif key in left_out or value is False or value in (None, [], defaults.get(key)):
            continue
        elif value is True:
            yield f"--{key.replace('_', '-')}"
        elif not isinstance(value, list):
            yield from _flag(key, value)
        else:
            for item in value if key in _REPEATED else [",".join(map(str, value))]:
                yield from _flag(key, item)


def _flag(key: str, value: object) -> list[str]:
    path = PurePath(str(value))
    return [f"--{key.replace('_', '-')}", path.name if path.is_absolute() else str(value)]


def _quote(word: str) -> str:
    """On one line, so that no text can close the block that holds it."""
    if word.isprintable():
        return shlex.quote(word)
    return "$'" + printable(word.replace("\\", "\\\\").replace("'", "\\'")) + "'"
