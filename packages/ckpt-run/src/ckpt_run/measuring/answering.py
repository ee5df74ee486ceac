"""The share of a chat's expected answers that a language model gives under greedy decoding.

One pass over a row shows each answer that the model would give token for token, and where any
other departs. Only from there is it decoded, and only while it may still be right.
"""

from collections.abc import Sequence
from dataclasses import asdict, dataclass
from itertools import chain, islice

import numpy as np

from ckpt_run.measuring.choices import Choices
from ckpt_run.measuring.expected import Expected
from ckpt_run.measuring.task_metrics import TaskMetric, share_right
from ckpt_run.running.following import (
    Session,
    greedy,
    logits_from,
    shared_length,
    sharing_order,
    top_choices,
)
from ckpt_run.tokenizer.loading import ModelTokenizer
from manifest_common import Row
from manifest_common.errors import InputError
from manifest_common.terminal import console

SHOWN = 3
_SHOWN_TOKENS = 24  # decoded past the verdict, for an answer that is shown
_SHOWN_CHARACTERS = 240
_SPARE_TOKENS = 512  # past twice the expected answer, for tokens that spell nothing
_MORE = "\N{HORIZONTAL ELLIPSIS}"


@dataclass(frozen=True)
class Attempt:
    right: bool
    ids: list[int]
    """As far as they were decoded."""
    ended: bool


@dataclass(frozen=True)
class ChangedAnswer:
    row: int
    """From 1."""
    prompt: str
    """Its end."""
    expected: str
    reference: str
    candidate: str
    candidate_is_right: bool


@dataclass(frozen=True)
class AnswerMetric(TaskMetric):
    """`rows` counts answers, of which `calls` are tool calls. Of those that just one of the models
    gets right, the candidate `lost` some and `gained` others, and `changed` shows the first."""

    calls: int
    lost: int
    gained: int
    changed: tuple[ChangedAnswer, ...]

    unit = "answer"

    def table_rows(self) -> list[tuple[str, object]]:
        rows = super().table_rows()
        if self.changed:
            rows.append(("changed", f"{self.lost:,} lost, {self.gained:,} gained"))
        for each in self.changed:
            rows += [
                (f"{'gained' if each.candidate_is_right else 'lost'}, row {each.row}", each.prompt),
                ("  expected", each.expected),
                ("  reference", each.reference),
                ("  candidate", each.candidate),
            ]
        return rows


class Answerer:
    """A model, with the rows in its own tokenizer's ids. What is `known` is not run again."""

    def __init__(
        self,
        session: Session,
        tokenizer: ModelTokenizer,
        rows: Sequence[Row],
        known: Choices | None = None,
    ) -> None:
        self._known = known or Choices()
        self.session, self.tokenizer, self._rows = session, tokenizer, rows
        self._stops = frozenset(tokenizer.special_ids(tokenizer.vocab_size).eos)
        self._added = tokenizer.backend.get_added_tokens_decoder()

    def __len__(self) -> int:
        return len(self._rows)

    def row(self, number: int) -> Row:
        return self._rows[number].unpadded()

    def whole_answers(self, number: int) -> set[int]:
        """Which of a row's answers have a prompt, and an end within the row and the context."""
        row, opening = self.row(number), len(self.tokenizer.single.specials[0])
        end = min(len(row.input_ids), self.session.context)
        spans = enumerate(row.answers)
        return {which for which, (start, stop) in spans if opening < start and stop <= end}

    def attempts(self, asked: dict[int, list[int]]) -> dict[tuple[int, int], Attempt]:
        """By the numbers of a row and of an answer in it. Earlier answers are the expected ones."""
        numbers, found = list(asked), {}
        order = sharing_order(len(numbers), lambda at: self.row(numbers[at]).input_ids)
        for at, lasting in console.track(order, "Answering"):
            number = numbers[at]
            row = self.row(number)
            spans = [row.answers[which] for which in asked[number]]
            for which, (start, stop) in zip(asked[number], spans, strict=True):
                ids = row.input_ids[:stop]
                choices = self._known.get(row, start, stop)
                if choices is None:
                    slabs = logits_from(self.session, ids[:-1], start - 1, lasting)
                    choices = list(chain.from_iterable(map(top_choices, slabs)))
                found[number, which] = self._attempt(ids, start, choices, lasting)
        return found

    def _attempt(self, ids: list[int], start: int, choices: list[int], lasting: int) -> Attempt:
        wanted = ids[start:]
        agreed = shared_length(wanted, choices)
        if agreed == len(wanted):
            return Attempt(True, wanted, True)
        expected, stops = self.expected(wanted), self._stops_of(wanted)
        given = choices[: agreed + 1]
        following = greedy(self.session, ids[:start] + given, min(lasting, start))
        while given[-1] not in stops:
            text = self.text(given)
            if wanted[-1] not in stops and given[-1] == wanted[-1] and expected.is_met_by(text):
                return Attempt(True, given, True)  # this template ends a turn with plain text
            too_long = len(given) > 2 * len(wanted) + _SPARE_TOKENS
            hopeful = self._is_token(given[-1]) and not too_long and expected.may_follow(text)
            if not hopeful or (token := next(following, None)) is None:
                return Attempt(False, given, False)
            given.append(token)
        return Attempt(expected.is_met_by(self.text(given[:-1])), given, True)

    def expected(self, wanted: list[int]) -> Expected:
        body = wanted[:-1] if wanted[-1] in self._stops_of(wanted) else wanted
        return Expected(self.text(body), self.tokenizer.config.get("response_template"))

    def wanted(self, number: int, which: int) -> list[int]:
        row = self.row(number)
        return row.input_ids[slice(*row.answers[which])]

    def prompt(self, number: int, which: int) -> list[int]:
        row = self.row(number)
        return row.input_ids[: row.answers[which][0]]

    def shown(self, number: int, which: int, attempt: Attempt) -> str:
        """A wrong answer is decoded a little further, to show what became of it."""
        ids, stops = list(attempt.ids), self._stops_of(self.wanted(number, which))
        if not attempt.ended:
            following = greedy(self.session, self.prompt(number, which) + ids)
            for token in islice(following, _SHOWN_TOKENS):
                ids.append(token)
                if token in stops:
                    break
        if ids[-1] in stops:
            return self.text(ids[:-1])
        return self.text(ids) + ("" if attempt.ended else _MORE)

    def text(self, ids: list[int]) -> str:
        return self.tokenizer.decode(list(filter(self._is_token, ids)))

    def _is_token(self, token: int) -> bool:
        return 0 <= token < self.tokenizer.vocab_size

    def _stops_of(self, wanted: list[int]) -> frozenset[int]:
        last = self._added.get(wanted[-1])
        return self._stops | {wanted[-1]} if last and last.special else self._stops


def has_answers(rows: Sequence[Row] | None) -> bool:
    return any(row.answers for row in rows or ())


def grade_answers(reference: Answerer, candidate: Answerer) -> AnswerMetric:
    sides = reference, candidate
    asked = _asked(sides)
    keys = [(number, which) for number, some in asked.items() for which in some]
    theirs, ours = (side.attempts(asked) for side in sides)
    right = [np.array([side[key].right for key in keys]) for side in (theirs, ours)]
    lost = [key for key in keys if theirs[key].right and not ours[key].right]
    gained = [key for key in keys if ours[key].right and not theirs[key].right]

    def changed(number: int, which: int) -> ChangedAnswer:
        prompt = reference.tokenizer.backend.decode(reference.prompt(number, which))
        texts = _around_difference(
            reference.expected(reference.wanted(number, which)).text,
            reference.shown(number, which, theirs[number, which]),
            candidate.shown(number, which, ours[number, which]),
        )
        ending = " ".join(prompt.split())
        if len(ending) > _SHOWN_CHARACTERS // 2:
            ending = _MORE + ending[-_SHOWN_CHARACTERS // 2 :]
        return ChangedAnswer(number + 1, ending, *texts, ours[number, which].right)

    return AnswerMetric(
        **asdict(share_right("right_answers", *right)),
        calls=sum(bool(reference.expected(reference.wanted(*key)).calls) for key in keys),
        lost=len(lost),
        gained=len(gained),
        changed=tuple(changed(*key) for key in [*lost, *gained][:SHOWN]),
    )


def _asked(sides: tuple[Answerer, Answerer]) -> dict[int, list[int]]:
    """By row, the answers that both models can be asked for."""
    asked, marked = {}, 0
    for number in range(len(sides[0])):
        marked += len(sides[0].row(number).answers)
        if whole := sides[0].whole_answers(number) & sides[1].whole_answers(number):
            asked[number] = sorted(whole)
    advice = "raise `calib-data build --seq-len`, or export with a larger --context"
    if not asked:
        raise InputError(f"no answer ends within its row and the model's context; {advice}")
    if left_out := marked - sum(map(len, asked.values())):
        console.warn(
            f"the task metric leaves out {left_out:,} of {marked:,} answers, which do not end "
            f"within their row and the model's context; {advice}"
        )
    return asked


def _around_difference(expected: str, reference: str, candidate: str) -> tuple[str, str, str]:
    """The same stretch of each, which takes in the place where the two models part."""
    parting = shared_length(list(map(ord, reference)), list(map(ord, candidate)))
    start = max(0, parting - _SHOWN_CHARACTERS // 2)

    def stretch(text: str) -> str:
        stop = start + _SHOWN_CHARACTERS
        return (_MORE if start else "") + text[start:stop] + (_MORE if text[stop:] else "")

    return stretch(expected), stretch(reference), stretch(candidate)
