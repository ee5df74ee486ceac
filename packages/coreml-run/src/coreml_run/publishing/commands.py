"""The commands that made an artifact, as a script, from those that its lineage recorded."""

import re
import shlex
from collections import Counter

from ckpt_run.step import Draft
from ckpt_run.withholding import MODEL_ROLES
from manifest_common.manifest import Input, Manifest
from manifest_common.terminal.console import printable

_OUTPUT, _HOLDOUT_OUTPUT = "-o", "--holdout-output"


def commands(draft: Draft) -> list[str]:
    """Shell lines, earliest first. Data files and private values are shell variables."""
    script = _Script()
    script.add(draft)
    return script.lines


class _Script:
    def __init__(self) -> None:
        self.lines: list[str] = []
        self._words: dict[str, str] = {}  # for each input that has been named
        self._taken: Counter[str] = Counter()
        self._other_parts: dict[tuple[object, ...], str] = {}  # of builds that wrote two files

    def add(self, step: Draft | Manifest) -> str:
        """Append a step after those that it needs, and return the name of its output."""
        is_holdout = step.results.get("part") == "holdout"
        run = (*step.command, *(item.sha256 for item in step.inputs))
        if name := self._other_parts.pop((is_holdout, run), None):
            return name
        words: list[str] = []
        outputs = {}
        for flag, word in zip((None, *step.command), step.command, strict=False):
            if word is None:
                words.append(self._variable(str(flag)))
            elif not isinstance(word, str):
                words.append(self._input(step.inputs[int(word)]))
            elif flag in (_OUTPUT, _HOLDOUT_OUTPUT):
                outputs[flag] = _quote(self._unique(word))
                words.append(outputs[flag])
            else:
                words.append(_quote(word))
        self.lines.append(" ".join(words))
        if _HOLDOUT_OUTPUT in outputs and _OUTPUT in outputs:
            other = _OUTPUT if is_holdout else _HOLDOUT_OUTPUT
            self._other_parts[not is_holdout, run] = outputs[other]
        return outputs.get(_HOLDOUT_OUTPUT if is_holdout else _OUTPUT, "model")

    def _input(self, item: Input) -> str:
        if item.hub_id:
            return _quote(item.hub_id)
        if item.path and item.path.name == "tokenizer" and str(item.path.parent) in self._words:
            return self._words[str(item.path.parent)]  # a bundle's, which --tokenizer takes whole
        key = str(item.path or item.sha256 or id(item))
        if key not in self._words:
            self._words[key] = self._first_mention(item)
        return self._words[key]

    def _first_mention(self, item: Input) -> str:
        made = item.manifest
        if made and made.command:
            return self.add(made)
        if item.role in MODEL_ROLES and item.path:
            name = self._unique(item.path.name)
            word = _quote(f"./{name}" if name.startswith("-") else name)
        else:
            word = self._variable(item.role)
        if made:
            tool = printable(f"{made.tool.name} {made.tool.version}")
            self.lines.append(f"# {word} was made by {tool}")
        return word

    def _variable(self, name: str) -> str:
        unique = self._unique(name.strip("-").upper())
        return '"$' + re.sub("[^A-Z0-9]", "_", unique) + '"'

    def _unique(self, name: str) -> str:
        self._taken[name] += 1
        stem, dot, suffix = name.partition(".")
        return name if self._taken[name] == 1 else f"{stem}-{self._taken[name]}{dot}{suffix}"


def _quote(word: str) -> str:
    """On one line, so that no text can close the block that holds it."""
    if word.isprintable():
        return shlex.quote(word)
    return "$'" + printable(word.replace("\\", "\\\\").replace("'", "\\'")) + "'"
