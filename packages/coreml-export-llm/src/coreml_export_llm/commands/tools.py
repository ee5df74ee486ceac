"""The tools that a chat offers to its model, in the form that chat templates read."""

from __future__ import annotations

import json
import os
from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from ckpt_run.records import chats
from ckpt_run.records.errors import BadRow
from manifest_common import ToolError, UsageError
from manifest_common.disk.files import MAX_JSON_BYTES, StrPath, parse_json, read_json

Tools = StrPath | Sequence[Mapping[str, Any]]

_SCHEMA_KEYS = ("input_schema", "inputSchema")  # Anthropic's and MCP's names for `parameters`
_EXAMPLE = '[{"name": ..., "description": ..., "parameters": {...}}]'


def read_tools(given: Tools) -> list[dict[str, Any]]:
    """From a list, or from a JSON file with a list, one tool, or a list under `tools`."""
    if isinstance(given, str | os.PathLike):
        where, listed = os.fspath(given), _read_file(Path(given))
    else:
        where, listed = "tools", given
    if isinstance(listed, Mapping):
        listed = listed.get("tools", [listed])
    if not isinstance(listed, list | tuple) or not listed:
        raise ToolError(f"{where} must hold a list of tools, as in {_EXAMPLE}")
    try:
        json.dumps(listed, ensure_ascii=False, allow_nan=False).encode()
    except (TypeError, ValueError) as error:
        raise ToolError(f"{where} holds what JSON cannot: {error}") from None
    tools = [_tool(entry, f"{where}: tool {number}") for number, entry in enumerate(listed, 1)]
    ((name, count),) = Counter(tool["function"]["name"] for tool in tools).most_common(1)
    if count > 1:
        raise ToolError(f"{where} has {count} tools named {name!r}; give each its own name")
    return tools


def _read_file(path: Path) -> Any:
    if path == Path("-"):
        raise UsageError("chat reads its messages from stdin, so give --tools a file, not -")
    if path.is_dir():
        raise ToolError(f"{path} is a folder, not a JSON file of tools")
    if path.is_fifo():  # as from the shell's <(...)
        with path.open("rb") as stream:
            return parse_json(stream.read(MAX_JSON_BYTES), path)
    return read_json(path)


def _tool(entry: Any, where: str) -> dict[str, Any]:
    try:
        (tool,) = chats.normalise([], tools=[entry]).tools or []
    except BadRow:
        raise ToolError(f"{where} has no name; write the tools as {_EXAMPLE}") from None
    function = {
        "parameters" if key in _SCHEMA_KEYS else key: value
        for key, value in tool["function"].items()
        if key != "type"
    }
    schema = function.get("parameters", {})
    if not isinstance(schema, Mapping) or not isinstance(schema.get("properties", {}), Mapping):
        raise ToolError(
            f"{where}: its parameters must be a JSON schema, "
            'as in {"type": "object", "properties": {"city": {"type": "string"}}}'
        )
    return {**tool, "function": function}
