"""What a model's outputs mean: its task, its classes and how its scores are read."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

Scoring = Literal["softmax", "independent", "sigmoid", "regression"]
"""Rival classes, each label's own logit or probability, or plain numbers."""

PROBLEM_TYPES: dict[str, Scoring] = {
    "single_label_classification": "softmax",
    "multi_label_classification": "independent",
    "regression": "regression",
}


@dataclass(frozen=True)
class Head:
    task: str | None
    """embed, classify, classify-tokens or answer; None where a package does not tell."""
    output: str
    names: list[str]
    """One for each score of a classifier: the class's name, or else its number."""
    scoring: Scoring | None = None

    @property
    def multi_label(self) -> bool:
        return self.scoring in ("independent", "sigmoid")

    @property
    def regression(self) -> bool:
        return self.scoring == "regression"


def is_nameless(names: list[str]) -> bool:
    numbers = list(map(str, range(len(names))))
    return names in (numbers, [f"LABEL_{number}" for number in numbers])


def class_names(heads: Sequence[Head]) -> list[list[str]]:
    """A model whose classes have no names of their own goes by the other's."""
    named = [head.names for head in heads if not is_nameless(head.names)]
    # Failing real names, a file may still spell its labels as LABEL_0 and so on.
    fallback = named[0] if named else max(head.names for head in heads)
    return [fallback if is_nameless(head.names) else head.names for head in heads]


def head_from_config(config: Any, task: str) -> Head:
    """`config` is that of a transformers model."""
    names = [str(config.id2label.get(at, at)) for at in range(config.num_labels)]
    return Head(task, "logits", names, PROBLEM_TYPES.get(config.problem_type))
