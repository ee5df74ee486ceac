"""A tagger, judged on the entities that it finds in sentences whose words have tags."""

from __future__ import annotations

from bisect import bisect_right
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import islice, pairwise
from typing import TYPE_CHECKING, Any

import numpy as np

from ckpt_run.measuring.heads import Head, class_names, is_nameless
from ckpt_run.measuring.labelled_rows import Labelled, tokenized
from ckpt_run.measuring.labels import alike, label_name
from ckpt_run.measuring.tags import Entity, Tag, entities_of, read_tags
from ckpt_run.measuring.task_metrics import Grader, LeadingMetric, Reading, TaskMetric, share_right
from ckpt_run.metrics import Array
from manifest_common import Row
from manifest_common.errors import InputError
from manifest_common.terminal.console import warn

if TYPE_CHECKING:
    from ckpt_run.tokenizer.texts import TextEncoder

_HOW_TO_NAME = (
    "name the data's numbers with `calib-data build --label-column COL --label-names O,B-PER,...`"
)
_LEAST_WORDS, _MOST = 3, 2 / 3  # that show a class number to be another class of the model


@dataclass(frozen=True)
class EntityMetric(LeadingMetric):
    """`rows` counts sentences, and `entities` those that their tags mark."""

    entities: int

    def counted(self) -> str:
        return f"{self.entities:,} entities in {self.rows:,} sentences"


def predicted_classes(logits: Array) -> Array:
    """-1 for a word whose logits are not finite."""
    return np.where(np.isfinite(logits).all(1), logits.argmax(1), -1)


def class_tags(names: Sequence[str]) -> list[Tag | None]:
    """The tag of each class, and last that of -1."""
    return [*map(read_tags(names).get, names), None]


class Sentences:
    """The first `count` rows, with all tags checked against the models' classes."""

    def __init__(self, rows: Labelled, count: int | None, heads: Sequence[Head]) -> None:
        self._rows = rows
        self._texts: list[str] = []
        self._edges = [0]  # where each sentence's words begin, among all
        labels: list[str] = []
        numbered: dict[str, str] = {}
        for number, row in enumerate(islice(rows, count), 1):
            own = list(map(label_name, _tags(row, f"{rows.name}, row {number}")))
            if isinstance(row.label_number, list):
                numbered |= zip(map(label_name, row.label_number), own, strict=False)
            labels += own
            self._texts.append(row.texts[0])
            self._edges.append(len(labels))

        names = class_names(heads)
        if is_nameless(names[0]):
            if not numbered:
                raise InputError(f"the model's classes have no names, so {_HOW_TO_NAME}")
            names = [[numbered.get(str(at), name) for at, name in enumerate(names[0])]] * len(names)
        self._names, self._tags = names[0], [class_tags(each) for each in names]
        self._numbers: Array | None = None
        if all(label.removeprefix("-").isdecimal() for label in labels):
            self._numbers = self._class_numbers(labels)
            wanted = [self._tags[0][number] for number in self._numbers]
        else:
            wanted = list(map(self._in_models_types(sorted(set(labels))).get, labels))
        self._wanted = self._entities(wanted)
        if not any(self._wanted):
            raise InputError(f"the tags in {rows.name} mark no entity")

    def grader(self) -> Grader:
        return Grader(self._grade, self._read)

    def _class_numbers(self, labels: list[str]) -> Array:
        if unknown := set(labels) - set(map(str, range(len(self._names)))):
            raise InputError(
                f"the tag {min(unknown):.20} in {self._rows.name} is none of the model's "
                f"{len(self._names)} classes; {_HOW_TO_NAME}"
            )
        return np.array(labels, int)

    def _in_models_types(self, labels: list[str]) -> dict[str, Tag]:
        """The data may have another scheme than the model, and `person` for its `PER`."""
        tags, own = read_tags(labels), sorted({tag.type for tag in self._tags[0] if tag})
        types = {}
        for kind in sorted({tag.type for tag in tags.values()}):
            types[kind] = kind if kind in own else next((own[at] for at in alike(kind, own)), None)
        if unknown := [kind for kind, found in types.items() if found is None]:
            problem = (
                f"{self._rows.name} has entities of the type {', '.join(unknown):.100}, "
                f"and the model only {', '.join(own):.200}"
            )
            if len(unknown) == len(types):
                raise InputError(problem)
            warn(f"{problem}; they count as missed")
        return {name: Tag(types[t.type] or t.type, t.opens, t.closes) for name, t in tags.items()}

    def _entities(self, tags: Sequence[Tag | None]) -> list[set[Entity]]:
        return [set(entities_of(tags[start:stop])) for start, stop in pairwise(self._edges)]

    def _read(self, encoder: TextEncoder, length: int) -> Reading:
        """As `predict` reads a text: in windows, and each word by its first token."""
        picked: list[int] = []

        def rows() -> Iterator[Row]:
            passed = 0
            for text in self._texts:
                tokens, positions = encoder.all_tokens(text, encoder.settings.prompt), []
                for row, own in encoder.windows(tokens, length):
                    positions += [passed + at for at in own]
                    passed += len(row.input_ids)
                    yield row
                ends, start = [token.end for token in tokens], 0
                for word in text.split(" "):
                    first = bisect_right(ends, max(start - 1, 0))  # it may be the bare space
                    start += len(word) + 1
                    has_token = first < len(positions) and tokens[first].start < start - 1
                    picked.append(positions[first] if has_token else -1)

        made = tokenized(rows(), self._rows, encoder)
        return Reading(made, np.array(picked))

    def _grade(self, reference: Array, candidate: Array) -> TaskMetric:
        classes = predicted_classes(reference), predicted_classes(candidate)
        if self._numbers is not None:
            self._require_same_order(self._numbers, classes[0])
        wanted, sides = np.array(list(map(len, self._wanted))), []
        for tags, chosen in zip(self._tags, classes, strict=True):
            each = self._entities([tags[number] for number in chosen])
            found = np.array(list(map(len, each)))
            right = np.array([len(a & b) for a, b in zip(each, self._wanted, strict=True)])
            sides.append(
                [_ratio(2 * right, found + wanted), _ratio(right, found), _ratio(right, wanted)]
            )
        first, *others = map(share_right, ("entity_f1", "precision", "recall"), *sides)
        beside = {metric.name: metric for metric in others}
        return EntityMetric(**vars(first), others=beside, entities=int(wanted.sum()))

    def _require_same_order(self, numbers: Array, said: Array) -> None:
        """Data sets and models often number the same tags differently, as CoNLL-2003 and
        dslim/bert-base-NER do. Then a number and another class mostly go together."""
        together = Counter(zip(numbers.tolist(), said.tolist(), strict=True))
        given, chosen = Counter(numbers.tolist()), Counter(said.tolist())
        for (number, other), count in together.most_common():
            mostly = count >= max(_LEAST_WORDS, _MOST * given[number], _MOST * chosen[other])
            if mostly and other not in (number, -1):
                raise InputError(
                    f"{self._rows.name} seems to number its tags otherwise than the model: its "
                    f"{number} is on words that the reference tags {self._names[other]}, while "
                    f"the model's {number} is {self._names[number]}; {_HOW_TO_NAME}"
                )


def _tags(row: Row, where: str) -> list[Any]:
    words = row.texts[0].count(" ") + 1 if len(row.texts) == 1 else None
    if not isinstance(row.label, list) or len(row.label) != words:
        raise InputError(
            f"{where}: a tagger needs a text and a tag for each word; build .jsonl rows from "
            "`tokens` with `calib-data build --label-column ner_tags`"
        )
    return row.label


def _ratio(parts: Array, wholes: Array) -> Array:
    """A value for each sentence, whose mean is the ratio of the sums and whose standard error is
    that ratio's (the delta method)."""
    if not wholes.any():
        return np.zeros(len(wholes))
    ratio = parts.sum() / wholes.sum()
    return np.asarray(ratio + (parts - ratio * wholes) / wholes.mean())
