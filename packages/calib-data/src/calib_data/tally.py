"""What happened to each row, so that nothing is lost without being counted."""

from collections import Counter
from dataclasses import dataclass, field

from manifest_common import ToolError


class BadRow(Exception):
    """One row cannot be used. Whoever knows its file and line reports it."""


_CHANGES = {
    "truncated": "cut to --seq-len (--pack splits long records instead)",
    "text_fallback": "taken as plain text, because the tokenizer has no chat template",
    "tools_omitted": "rendered without their tool definitions, which the chat template ignores",
    "tool_turns_as_text": "rendered with tool turns as plain text, as the chat template has no form for them",
    "media_omitted": "rendered without their images, audio or video",
    "decomposed_accents": "written with decomposed (NFD) accents, which tokenize differently; --clean composes them",
}


@dataclass
class Tally:
    """Counts for one run. Each record read is either used or dropped for one reason."""

    skip_invalid: bool = False
    read: Counter[int] = field(default_factory=Counter)  # by the source's position
    dropped: Counter[str] = field(default_factory=Counter)
    tokenized: int = 0
    first_invalid: str | None = None
    warnings: list[str] = field(default_factory=list)

    def invalid(self, where: str, problem: BadRow) -> None:
        if not self.skip_invalid:
            raise ToolError(f"{where}: {problem} (--skip-invalid skips bad rows)") from problem
        self.dropped["invalid"] += 1
        self.first_invalid = self.first_invalid or f"{where}: {problem}"

    def warn(self, message: str) -> None:
        if message not in self.warnings:
            self.warnings.append(message)

    def warn_of_changes(self, changed: Counter[str]) -> None:
        if self.first_invalid:
            skipped = counted(self.dropped["invalid"], "bad row")
            self.warn(f"skipped {skipped}; the first is {self.first_invalid}")
        for reason, text in _CHANGES.items():
            if changed[reason]:
                self.warn(f"{counted(changed[reason], 'record')} {text}")

    def account(self) -> str:
        """Say where the records went, for a result that is short or empty."""
        drops = [f"{n:,} {why.replace('_', ' ')}" for why, n in sorted(self.dropped.items()) if n]
        text = f"{counted(self.read.total(), 'record')} read"
        return f"{text}; dropped {', '.join(drops)}" if drops else text


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"
