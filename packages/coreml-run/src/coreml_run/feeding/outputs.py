"""A package's outputs on token rows, in the form in which ckpt-run measures a model.

A stateful model takes a row's last tokens one at a time, so that decoding is measured too. Of rows
that share a prompt, only the first is decoded. A runtime that scores only a call's last token takes
every token that way.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from os import PathLike
from typing import Any

import numpy as np

from ckpt_run.measuring.fidelity import Candidate
from ckpt_run.metrics import as_logits
from coreml_run.engine.backends import load
from coreml_run.engine.runner import Runner
from coreml_run.feeding.answers import answer_logits
from coreml_run.feeding.session import row_slabs, run_rows
from coreml_run.feeding.tokens import TokenLayout, token_layout
from coreml_run.mlpackage import metadata
from coreml_run.mlpackage.graph import Array, Function
from coreml_run.mlpackage.package import Package, PackageLike
from manifest_common.artifacts.rows import Row
from manifest_common.errors import InputError
from manifest_common.terminal.console import track

# A stale state read spoils decoding alone, so a comparison ends each row with single tokens.
DECODE_STEPS = 4


def package_outputs(
    model: Runner | PackageLike,
    function: str | None = None,
    *,
    output: str | None = None,
    steps: int = 0,
) -> Candidate:
    """A function from rows to [positions, width] arrays: one position a token, or one a row.

    A path is loaded with `stream`. `output` defaults to the main one, and probabilities come as
    logits. A stateful model takes the last `steps` tokens of each row one at a time. An answer's
    start and end logits come side by side. A language model gives a chat's logits only for the
    tokens of its marked answers.
    """
    if isinstance(model, Package | str | PathLike):
        model = load(model, function, stream=True, every_token=True)
    runner, graph = model, model.function
    layout = token_layout(runner.package, graph.name)
    name = output or layout.output
    if name not in graph.outputs:
        raise InputError(f"{runner.package.name} has no output {name!r}")
    activation = graph.activation(name)
    answers = name == metadata.ANSWER_OUTPUTS[0] and metadata.ANSWER_OUTPUTS[1] in graph.outputs

    per_token = is_per_token(graph, layout, name)
    writes = per_token and layout.is_language_model and name == layout.output

    def one_row(values: dict[str, Any]) -> Iterator[Array]:
        if answers:
            return iter([np.stack([values[end] for end in metadata.ANSWER_OUTPUTS], 1)])
        value = values[name]
        return iter([_flat(graph, name, value)[None]])

    def outputs(rows: Sequence[Row]) -> Iterator[Array]:
        if (longest := max((sum(row.attention_mask) for row in rows), default=0)) > layout.context:
            raise InputError(
                f"a row has {longest:,} tokens, and {runner.package.name} takes {layout.context:,}"
            )
        if writes and any(row.answers for row in rows):
            each = answer_logits(runner, rows, steps)
        elif per_token:
            each = (row_slabs(runner, row, steps, name) for row in rows)
        else:
            each = map(one_row, run_rows(runner, rows))
        for slabs in track(each, "Running the package", len(rows)):
            for values in slabs:
                yield as_logits(values, activation) if activation else values

    return outputs


def row_vector(graph: Function, output: str, value: Any) -> Array:
    """An output that there is one of for a row. Probabilities come as logits."""
    vector, activation = _flat(graph, output, value), graph.activation(output)
    return as_logits(vector, activation) if activation else vector


def _flat(graph: Function, output: str, value: Any) -> Array:
    if isinstance(value, dict):  # Apple's runtime keeps no order
        value = [value[label] for label in classes(graph, output)]
    return np.asarray(value, np.float32).ravel()


def is_per_token(graph: Function, layout: TokenLayout, output: str) -> bool:
    """Whether an output can give a vector for each token."""
    if graph.outputs[output].kind != "array":
        return False
    ranked = len(graph.types[output].shape) > len(layout.features["ids"].shape)
    return layout.is_stateful or (ranked and output not in layout.pooled_outputs)


def classes(graph: Function, output: str) -> list[str | int]:
    """The labels of a classifier's probabilities, in the order of its scores."""
    op = graph.producers.get(output)
    labels = graph.constant(op.input("classes")) if op else None
    return list(labels.array().tolist()) if labels else []
