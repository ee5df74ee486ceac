"""What a model's outputs mean: its task, its classes and how its scores are read."""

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


def head_from_config(config: Any, task: str) -> Head:
    """`config` is that of a transformers model."""
    names = [str(config.id2label.get(at, at)) for at in range(config.num_labels)]
    return Head(task, "logits", names, PROBLEM_TYPES.get(config.problem_type))
