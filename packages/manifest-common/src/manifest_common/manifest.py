"""The manifest: what a tool wrote, from what, and what it measured."""

import math
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, TypeVar

from manifest_common.disk.files import StrPath, absolute, is_path, read_json_object
from manifest_common.disk.json_types import ANY_KEY, wrong_type
from manifest_common.disk.staging import finish_killed_commit
from manifest_common.errors import ToolError

SCHEMA = 1
SUFFIX = ".manifest.json"

T = TypeVar("T")
Word = str | int | None  # of a command: text, the index of an input, or a private value

_FIGURES = dict.fromkeys(("kl", "top1", "cosine", "stderr", "tokens", "probability_lost"), float)
_FIGURES |= dict.fromkeys(("bits_per_byte", "reference_bits_per_byte"), float)
# The results that a tool other than their writer reads.
_RESULT_TYPES = {
    "tokenizer": {"fingerprint": str, "vocab_size": int, "special_ids": [int], "unknown_id": int},
    "records": [str],
    "fidelity": dict,
    "total": {
        **_FIGURES,
        **dict.fromkeys(("data", "rows", "worst", "lost_most", "skipped"), str),
        "against": dict.fromkeys(("hub_id", "revision", "path", "sha256"), str),
        "kinds": {ANY_KEY: _FIGURES},
        **{counted: {ANY_KEY: int} for counted in ("calls", "entities")},
        "left_out": [str],
    },
}


@dataclass(frozen=True)
class Check:
    """A measured value against its limit. NaN passes no check."""

    name: str
    value: float | None
    limit: float | None
    passed: bool

    @classmethod
    def at_most(cls, name: str, value: float, limit: float) -> "Check":
        return cls(name, value, limit, bool(value <= limit))

    @classmethod
    def at_least(cls, name: str, value: float, limit: float) -> "Check":
        return cls(name, value, limit, bool(value >= limit))


@dataclass(frozen=True)
class Tool:
    name: str
    version: str


@dataclass(frozen=True)
class Artifact:
    path: Path
    bytes: int
    sha256: str
    weights_sha256: str | None = None


@dataclass(frozen=True)
class Input:
    """One thing that a tool read. With neither `path` nor `hub_id`, it came from a stream.

    `unsure` marks a model that changed after a tool wrote it, when its manifest cannot tell
    whether the weights did. It may be an original or not, so no total is measured against it.
    `card` is what a model's own card says of its licence and languages.
    """

    role: str
    path: Path | None = None
    hub_id: str | None = None
    revision: str | None = None
    sha256: str | None = None
    manifest: "Manifest | None" = None
    weights_sha256: str | None = None
    unsure: bool = False
    card: Mapping[str, Sequence[str]] | None = None

    def origin(self) -> "Input":
        """The first input of this role in the lineage: for a model, the one it all began with."""
        earlier = self.manifest.inputs if self.manifest else ()
        return next((item.origin() for item in earlier if item.role == self.role), self)


@dataclass(frozen=True)
class Manifest:
    """Paths are absolute in memory, and relative to the manifest in a file."""

    tool: Tool
    kind: str
    output: Artifact
    inputs: tuple[Input, ...] = ()
    options: Mapping[str, Any] = field(default_factory=dict)
    libraries: Mapping[str, str] = field(default_factory=dict)
    results: Mapping[str, Any] = field(default_factory=dict)
    checks: tuple[Check, ...] = ()
    command: tuple[Word, ...] = ()

    def as_input(self, role: str = "model") -> Input:
        """The artifact as the input of something made from it at once, such as its zip."""
        made = self.output
        return Input(
            role, made.path, sha256=made.sha256, manifest=self, weights_sha256=made.weights_sha256
        )

    def lineage(self, depth: int = 1) -> Iterator[tuple[int, Input]]:
        """Every input with its depth, each followed by its own inputs."""
        for item in self.inputs:
            yield depth, item
            if item.manifest:
                yield from item.manifest.lineage(depth + 1)

    def to_json(self, base: Path | None = None) -> dict[str, Any]:
        """Plain JSON values, with paths relative to the folder `base`, or absolute without it."""

        def location(path: Path) -> str:
            return Path(os.path.relpath(path, base)).as_posix() if base else str(path)

        def entry(item: Input) -> dict[str, Any]:
            earlier = item.manifest and item.manifest.to_json(base)
            path = item.path and location(item.path)
            return given(
                vars(item) | {"path": path, "manifest": earlier, "unsure": item.unsure or None}
            )

        def given(fields: dict[str, Any]) -> dict[str, Any]:
            return {key: value for key, value in fields.items() if value is not None}

        return {
            "schema": SCHEMA,
            "tool": asdict(self.tool),
            "kind": self.kind,
            "output": given(vars(self.output) | {"path": location(self.output.path)}),
            "inputs": [entry(item) for item in self.inputs],
            **given({"command": list(self.command) or None}),
            "options": plain(self.options),
            "libraries": dict(self.libraries),
            "results": _move_original(plain(self.results), lambda p: location(Path(p))),
            "checks": [plain(vars(check)) for check in self.checks],
        }

    @classmethod
    def from_json(cls, data: Mapping[str, Any], base: Path, name: object) -> "Manifest":
        """Read parsed JSON whose relative paths start at `base`. `name` is used in errors."""

        def malformed(key: str) -> ToolError:
            return ToolError(f"{name} is not a manifest: `{key}` is missing or malformed")

        def get(parent: object, key: str, kind: type[T], default: T | None = None) -> T:
            value = parent.get(key, default) if isinstance(parent, dict) else None
            if not isinstance(value, kind):
                raise malformed(key)
            return value

        def text(parent: object, key: str) -> str | None:
            return get(parent, key, str, "") or None

        def number(parent: dict[str, Any], key: str) -> float | None:
            value = parent.get(key)
            if value is None or (isinstance(value, int | float) and not abs(value) > 2**1023):
                return value
            raise malformed(key)

        def location(path: str) -> Path:
            if not is_path(path):
                raise malformed("path")
            return Path(os.path.normpath(base / path))

        def entry(item: object) -> Input:
            path, earlier = text(item, "path"), get(item, "manifest", dict, {})
            card = get(item, "card", dict, {})
            if None in card.values() or wrong_type(card, {ANY_KEY: [str]}):
                raise malformed("card")
            return Input(
                get(item, "role", str),
                location(path) if path else None,
                text(item, "hub_id"),
                text(item, "revision"),
                text(item, "sha256"),
                cls.from_json(earlier, base, name) if earlier else None,
                text(item, "weights_sha256"),
                get(item, "unsure", bool, False),
                card or None,
            )

        if (schema := get(data, "schema", int)) > SCHEMA:
            raise ToolError(
                f"{name} has manifest schema {schema}, and this release reads up to {SCHEMA}; "
                "upgrade manifest-common"
            )
        tool, output = get(data, "tool", dict), get(data, "output", dict)
        results = get(data, "results", dict, {})
        if fault := wrong_type(results, _RESULT_TYPES):
            raise ToolError(f"{name} is not a manifest: `results.{fault[0]}` must be {fault[1]}")
        inputs, command = get(data, "inputs", list, []), get(data, "command", list, [])
        if not all(isinstance(word, str | None) or word in range(len(inputs)) for word in command):
            raise malformed("command")
        return cls(
            Tool(get(tool, "name", str), get(tool, "version", str)),
            get(data, "kind", str),
            Artifact(
                location(get(output, "path", str)),
                get(output, "bytes", int),
                get(output, "sha256", str),
                text(output, "weights_sha256"),
            ),
            tuple(entry(item) for item in inputs),
            get(data, "options", dict, {}),
            get(data, "libraries", dict, {}),
            _move_original(results, lambda path: str(location(path))),
            tuple(
                Check(
                    get(c, "name", str),
                    number(c, "value"),
                    number(c, "limit"),
                    get(c, "passed", bool),
                )
                for c in get(data, "checks", list, [])
            ),
            tuple(command),
        )


def _move_original(results: dict[str, Any], move: Callable[[str], str]) -> dict[str, Any]:
    """`results` with `total.against.path`, its one path, passed through `move`."""
    total = results.get("total") or {}
    if not (against := total.get("against") or {}).get("path"):
        return results
    return results | {"total": total | {"against": against | {"path": move(against["path"])}}}


class CheckFailed(ToolError):
    """A check was missed. `manifest` describes the rejected result, where one was kept."""

    exit_code = 3

    def __init__(self, message: str, manifest: Manifest | None = None) -> None:
        super().__init__(message)
        self.manifest = manifest


def plain(value: Any) -> Any:
    """Turn a value into strict JSON's types. NaN and infinity, which JSON lacks, become null."""
    if type(value) in (str, int):  # nearly all of a manifest with a hash for each record
        return value
    if hasattr(value, "__dataclass_fields__"):
        return plain(asdict(value))
    if isinstance(value, Mapping):
        return {str(key): plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [plain(item) for item in value]
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if hasattr(value, "tolist"):
        return plain(value.tolist())
    return None if isinstance(value, float) and not math.isfinite(value) else value


def manifest_path(artifact: Path) -> Path:
    return artifact.with_name(artifact.name + SUFFIX)


def repair(artifact: StrPath) -> None:
    """If a run was killed while moving this artifact and its manifest into place, finish that."""
    finish_killed_commit(Path(os.path.realpath(os.fspath(artifact).removesuffix(SUFFIX))), SUFFIX)


def find_manifest(artifact: StrPath) -> Path | None:
    """The manifest file beside an artifact, or beside what it links to."""
    repair(artifact)
    places = (absolute(artifact), Path(os.path.realpath(artifact)))
    return next((manifest_path(p) for p in places if p.name and manifest_path(p).is_file()), None)


def read_manifest(path: StrPath) -> Manifest:
    """Read a manifest, given its file or the artifact beside it."""
    repair(path)
    file = absolute(path) if os.fspath(path).endswith(SUFFIX) else find_manifest(path)
    if file is None:
        raise ToolError(f"{path} has no manifest: {absolute(path).name}{SUFFIX} is not beside it")
    return Manifest.from_json(read_json_object(file), file.parent, file)
