"""What happened to each row, so that nothing is lost without being counted."""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field

from ckpt_run.records.errors import BadRow
from manifest_common import ToolError
from manifest_common.terminal import console

NO_ANSWER = "cut_before_answer"

_CHANGES = {
    "text_fallback": "taken as plain text, because the tokenizer has no chat template",
    "tools_omitted": "rendered without their tool definitions, which the chat template ignores",
    "tool_turns_as_text": "rendered with tool turns as text: the template has no form for them",
    "call_ids_replaced": "rendered with new ids for tool calls: the template takes only its own",
    "reasoning_as_text": "rendered with reasoning as text: the template has no form for it",
    "system_as_text": "rendered with the system prompt in the question: the template skips it",
    "media_omitted": "rendered without their images, audio or video",
    "decomposed_accents": "with decomposed (NFD) accents; --clean composes them",
}


@dataclass
class Tally:
    """Counts for one run. Each record read is either used or dropped for one reason."""

    skip_invalid: bool = False
    read: Counter[int] = field(default_factory=Counter)  # by the source's position
    dropped: Counter[str] = field(default_factory=Counter)
    tokenized: int = 0
    answered: int = 0  # the chats tried whose row reaches an answer
    length_needed: int = 0  # by those whose row does not
    applied: set[str] = field(default_factory=set)  # the options that met data they are for
    marks: set[str] = field(default_factory=set)  # those of the rows' marks that no count shows
    first_invalid: str | None = None
    _notices: dict[str, Callable[[str], None]] = field(default_factory=dict)

    def invalid(self, where: str, problem: BadRow) -> None:
        if not self.skip_invalid:
            raise ToolError(f"{where}: {problem} (--skip-invalid skips bad rows)") from problem
        self.dropped["invalid"] += 1
        self.first_invalid = self.first_invalid or f"{where}: {problem}"

    def warn(self, message: str) -> None:
        self._notices[message] = console.warn

    def note(self, message: str) -> None:
        self._notices[message] = console.note

    def report(self, changed: Counter[str]) -> None:
        """Notices wait for a run to succeed, so that a failure prints its one error alone."""
        if changed["truncated"]:
            cut = counted(changed["truncated"], "record")
            self.note(f"{cut} cut to --seq-len; --pack splits long records instead")
        if self.dropped[NO_ANSWER]:
            self.warn(
                f"passed over {counted(self.dropped[NO_ANSWER], 'chat')} that --seq-len cuts "
                f"before any answer; --seq-len {self.length_needed} would keep them"
            )
        if self.first_invalid:
            skipped = counted(self.dropped["invalid"], "bad row")
            self.warn(f"skipped {skipped}; the first is {self.first_invalid}")
        for reason, text in _CHANGES.items():
            if changed[reason]:
                self.warn(f"{counted(changed[reason], 'record')} {text}")
        for message, say in self._notices.items():
            say(message)

    @property
    def most_lack_answers(self) -> bool:
        return self.dropped[NO_ANSWER] > self.answered

    def account(self) -> str:
        """Say where the records went, for a result that is short or empty."""
        drops = [f"{n:,} {why.replace('_', ' ')}" for why, n in sorted(self.dropped.items()) if n]
        text = f"{counted(self.read.total(), 'record')} read"
        return f"{text}; dropped {', '.join(drops)}" if drops else text


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"
