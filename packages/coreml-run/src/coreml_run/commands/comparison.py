"""Comparing two packages, or one package in float32 and as declared."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, cast

import numpy as np

from ckpt_run.asking.flags import takes
from ckpt_run.measuring.answering import Answerer, has_answers
from ckpt_run.measuring.choices import Choices
from ckpt_run.measuring.differences import OutputDifference
from ckpt_run.measuring.fidelity import limit_checks
from ckpt_run.measuring.grading import Vectors, answer_metric, grader_for, readings_for
from ckpt_run.measuring.labelled_rows import from_texts, has_labels, has_texts
from ckpt_run.measuring.scoring import scored, with_answers
from ckpt_run.measuring.task_files import TaskFile, open_task_file
from ckpt_run.measuring.task_metrics import Grader, Reading, TaskMetric, drop_checks
from ckpt_run.metrics import Array
from ckpt_run.model.searching import Prompts
from ckpt_run.running.following import top_choices
from coreml_run.analysis.tracing import Divergence, Overflow, OverflowLog, first_divergence
from coreml_run.engine.backends import check_backend, load
from coreml_run.engine.model import Model
from coreml_run.engine.runner import Runner
from coreml_run.engine.split_model import SplitModel
from coreml_run.feeding.answers import answer_logits
from coreml_run.feeding.outputs import DECODE_STEPS, row_vector
from coreml_run.feeding.samples import Sample, Samples, as_samples, read_samples
from coreml_run.feeding.session import Session, run_calls
from coreml_run.feeding.tokenizing import text_encoder
from coreml_run.feeding.tokens import Call, token_layout
from coreml_run.mlpackage.package import Package, open_package
from coreml_run.options import Compare
from coreml_run.tasks.heads import read_head, scoring_of, search_settings
from manifest_common.artifacts.rows import Row, Rows
from manifest_common.errors import InputError, UsageError
from manifest_common.manifest import Check
from manifest_common.terminal.console import track

_TOLERANCE = 0.05
_FLAGS = {"kl": "--max-kl", "cosine": "--min-cosine", "relative_error": "--max-error"}


@dataclass(frozen=True)
class Comparison:
    reference: str
    candidate: str
    samples: int
    outputs: dict[str, dict[str, float]]
    """For each output, the measures that suit it."""
    worst_sample: str
    """The sample with the largest relative error, which is the one traced op by op."""
    matched_values: int
    """How many intermediate values the trace could pair up; 0 if there was no trace."""
    divergence: Divergence | None
    overflows: dict[str, list[Overflow]]
    """Under `reference` and `candidate`."""
    checks: tuple[Check, ...]
    task_metric: TaskMetric | None = None
    """On labelled rows, or chats with answers."""

    @property
    def passed(self) -> bool:
        return all(check.passed for check in self.checks)


@takes(Compare)
def compare(asked: Compare) -> Comparison:
    """Measure a candidate against a reference, and find the op where they part ways.

    Given one package, the torch backend compares float32 with the declared types, and the
    coreml backend compares the PyTorch simulation with Apple's runtime.
    Labelled rows, and chats with answers, give a task metric too, which may fall by `max_drop`
    points.
    """
    backend, function, tolerance = asked.backend, asked.function, asked.tolerance
    check_backend(backend, asked.device, asked.compute_units)
    if backend != "torch":
        asked.refuse(
            "tolerance", because="is for the op-by-op trace, which needs the torch backend"
        )
    if asked.data is None:
        raise UsageError("give --data, or a checkpoint and then a package: compare MODEL PKG")
    first = open_package(asked.reference)
    second = first if asked.candidate is None else open_package(asked.candidate)
    pairs, packages = _paired_outputs(first, second, function), (first, second)
    data = _open_data(asked, first)
    rows = data.rows if isinstance(data, Samples) else data
    heads = [read_head(package, function) for package in packages if has_labels(rows)]
    chatted = rows if isinstance(rows, Rows) and has_answers(rows) else None
    answered = chatted is not None and token_layout(first, function).is_language_model
    grader = grader_for(
        None if answered else rows,
        asked.samples,
        heads,
        None if answered else asked.max_drop,
        Prompts(asked.query_prompt, asked.passage_prompt),
        lambda: list(map(search_settings, packages)),
    )
    readings = _readings(grader, packages, function) if grader and grader.read else []
    if readings:
        given = [
            read_samples(own.rows, p, function) for own, p in zip(readings, packages, strict=True)
        ]
        data, count = given[0], len(given[0])
    else:
        assert isinstance(data, Samples)
        given = _samples_for_each(data, packages, function, grader)
        count = min(len(data), asked.samples or len(data))
    same_ids = not data.tokens or _share_tokenizer(packages, function)

    options: dict[str, Any] = {"backend": backend, "device": asked.device}
    options |= {"compute_units": asked.compute_units, "stream": True, "every_token": True}
    if asked.candidate is not None:
        names = first.name, second.name
        model = load(first, function, **options)
    elif backend == "coreml":
        names = f"{first.name} simulated", f"{first.name} on Core ML"
        model = load(first, function, stream=True, every_token=True)
    else:
        names = f"{first.name} in float32", f"{first.name} as declared"
        model = load(first, function, precision="float32", **options)
    sides = _Side(model, data.tokens), _Side(load(second, function, **options), data.tokens)

    differences = {}
    for name, other in pairs.items():
        scoring = scoring_of(first, function, name) or scoring_of(second, function, other)
        differences[name] = OutputDifference(name, scoring or "softmax")
    limits = {"kl": asked.max_kl, "cosine": asked.min_cosine, "relative_error": asked.max_error}
    worst = (-1.0, 0)
    vectors = [Vectors() for _ in heads] if grader else []
    if answered:
        chats = [cast(Row, _fitted(data[index], sides)) for index in range(count)]
        with_answers(chats)  # for its warning, or its refusal if there is none
        for side in sides:
            side.expect(chats)
    for index in track(range(count), "Comparing", count):
        sample, other_sample = (_fitted(own[index], sides) for own in given)
        expected, actual = sides[0].evaluate(sample), sides[1].evaluate(other_sample)
        if answered and not scored(chats[index]).any():
            continue
        if grader:
            for kept, side, head, outputs in zip(
                vectors, sides, heads, (expected, actual), strict=True
            ):
                value = outputs[head.output]
                per_token = head.task == "classify-tokens"
                kept.add(
                    value if per_token else row_vector(side.function, head.output, value)[None]
                )
        for name, other in pairs.items():
            error = differences[name].add(expected[name], actual[other], sides[0].row(sample, name))
            worst = max(worst, (error, index), key=lambda pair: pair[0])
        checks = _checks(differences, limits)  # refuses an idle limit at the first sample

    parting = _TOLERANCE if tolerance is None else tolerance
    traced = _fitted(given[0][worst[1]], sides)
    divergence, matched = _trace(sides, traced, parting) if same_ids else (None, 0)
    if tolerance is not None and not matched:
        raise UsageError(
            "--tolerance is for the op-by-op trace, and these packages have no values to match; "
            "to limit the error of the outputs, use --max-error"
        )
    arrays = [kept.array() for kept in vectors]
    if readings:
        arrays = list(map(Reading.graded, readings, arrays))
    metric = grader.grade(*arrays) if grader else None
    if chatted and answered:
        metric = answer_metric(lambda: _answerers(sides, chatted[:count]), asked.max_drop)
    return Comparison(
        *names,
        samples=count,
        outputs={name: difference.as_dict() for name, difference in differences.items()},
        worst_sample=f"a text of {data.name}" if readings else data.label(worst[1]),
        matched_values=matched,
        divergence=divergence,
        overflows={"reference": sides[0].log.overflows, "candidate": sides[1].log.overflows},
        checks=checks + drop_checks(metric, asked.max_drop),
        task_metric=metric,
    )


class _Side:
    """A model that notes each overflow as it predicts."""

    def __init__(self, model: Runner, tokens: bool) -> None:
        self.model = model
        self.package, self.function = model.package, model.function
        self.layout = token_layout(self.package, self.function.name) if tokens else None
        self.log = OverflowLog()
        self.choices = Choices()
        self._answers: Iterator[Iterable[Array]] | None = None
        if isinstance(model, SplitModel):
            model.audit = self.log.audit

    def make_state(self) -> Any:
        return self.model.make_state()

    def predict(self, data: Mapping[str, Any], state: Any = None) -> dict[str, Any]:
        if not isinstance(self.model, Model):
            return self.model.predict(data, state)
        hooks: dict[str, Any] = {"observe": self.log.check_input, "audit": self.log.audit}
        return self.model.predict_with(data, state, watch=self.function.inputs, **hooks)

    def calls(self, sample: Sample) -> list[dict[str, Any]]:
        if isinstance(sample, Row):
            return [call.inputs for call in self._calls(sample)]
        return [sample]

    def expect(self, chats: Sequence[Row]) -> None:
        """These will be evaluated in order, so a prompt that they share can be run once."""
        if len(self.function.outputs) == 1:
            self._answers = iter(answer_logits(self, chats, DECODE_STEPS))

    def evaluate(self, sample: Sample) -> dict[str, Any]:
        """A language model's logits are those of the positions that are `scored`."""
        layout = self.layout
        if not (isinstance(sample, Row) and layout and layout.is_language_model):
            return self._outputs(sample)
        if self._answers:
            slabs = list(next(self._answers))
            outputs = {layout.output: np.concatenate(slabs) if slabs else np.empty((0, 1))}
        else:
            outputs = self._outputs(sample)
            if sample.answers:
                outputs[layout.output] = outputs[layout.output][scored(sample)]
        if sample.answers:
            self.choices.add(sample, top_choices(outputs[layout.output]))
        return outputs

    def _outputs(self, sample: Sample) -> dict[str, Any]:
        if isinstance(sample, Row):
            return run_calls(self, self._calls(sample), self.make_state())
        return self.predict(sample, self.make_state())

    def row(self, sample: Sample, output: str) -> Row | None:
        """The tokens behind a language model's logits."""
        layout = self.layout
        writes = layout and layout.is_language_model and layout.output == output
        return sample if writes and isinstance(sample, Row) else None

    def _calls(self, row: Row) -> list[Call]:
        """A model that scores only a call's last token is given each token alone."""
        layout = self.layout
        assert layout is not None
        alone = layout.output in layout.pooled_outputs
        return layout.calls(row, layout.context if alone else DECODE_STEPS)


def _answerers(sides: tuple[_Side, _Side], rows: Sequence[Row]) -> tuple[Answerer, Answerer]:
    """The two have one tokenizer, and either may be the one that has it at hand."""
    try:
        tokenizer = text_encoder(sides[0].package).tokenizer
    except InputError:
        tokenizer = text_encoder(sides[1].package).tokenizer
    theirs, ours = (Answerer(Session(side.model), tokenizer, rows, side.choices) for side in sides)
    return theirs, ours


def _paired_outputs(first: Package, second: Package, function: str | None) -> dict[str, str]:
    ours, theirs = (list(package.function(function).outputs) for package in (first, second))
    pairs = {name: name for name in ours if name in theirs}
    left, right = ([name for name in names if name not in pairs] for names in (ours, theirs))
    # The converter's automatic names change from one conversion to the next, but not their order.
    if len(left) == len(right):
        pairs |= dict(zip(left, right, strict=True))
    elif left:
        raise InputError(
            f"{second.name} has no match for the output {left[0]!r} of {first.name}; "
            f"it gives {', '.join(theirs)}"
        )
    return {name: pairs[name] for name in ours}


def _open_data(asked: Compare, package: Package) -> Samples | TaskFile:
    assert asked.data is not None
    if isinstance(asked.data, TaskFile):
        return asked.data
    return open_task_file(asked.data) or as_samples(
        asked.data, package, asked.function, asked.resize
    )


def _share_tokenizer(packages: Sequence[Package], function: str | None) -> bool:
    return len({token_layout(package, function).fingerprint for package in packages} - {None}) <= 1


def _shared_length(packages: Sequence[Package], function: str | None) -> int:
    return min(token_layout(package, function).context for package in packages)


def _readings(grader: Grader, packages: Sequence[Package], function: str | None) -> list[Reading]:
    encoders = [text_encoder(packages[0])] * 2
    if not _share_tokenizer(packages, function):
        if read_head(packages[0], function).task == "classify-tokens":
            raise InputError(
                f"{packages[0].name} and {packages[1].name} use different tokenizers, so their "
                "tokens cannot be paired; compare each with the checkpoint"
            )
        encoders[1] = text_encoder(packages[1])
    return readings_for(grader, encoders, _shared_length(packages, function))


def _samples_for_each(
    data: Samples, packages: Sequence[Package], function: str | None, grader: Grader | None
) -> list[Samples]:
    """Text can serve two tokenizers."""
    if not data.tokens or _share_tokenizer(packages, function):
        return [data, data]
    if not (grader and data.rows and has_texts(data.rows)):
        raise InputError(
            f"{packages[0].name} and {packages[1].name} use different tokenizers, so the same "
            "rows cannot serve both; encoders can share the .jsonl rows of "
            "`calib-data build --label-column`, which hold their text"
        )
    length = _shared_length(packages, function)
    return [
        read_samples(from_texts(data.rows, text_encoder(p), length), p, function) for p in packages
    ]


def _fitted(sample: Sample, sides: tuple[_Side, _Side]) -> Sample:
    """A row cut to what both sides can take."""
    for side in sides:
        if side.layout and isinstance(sample, Row):
            sample = side.layout.fit(sample)
    return sample


def _trace(
    sides: tuple[_Side, _Side], sample: Sample, tolerance: float
) -> tuple[Divergence | None, int]:
    first, second = (side.model for side in sides)
    calls = [side.calls(sample) for side in sides]
    shapes = [[{n: np.shape(v) for n, v in call.items()} for call in own] for own in calls]
    if isinstance(first, Model) and isinstance(second, Model) and shapes[0] == shapes[1]:
        return first_divergence(first, second, calls[0], tolerance)
    return None, 0


def _checks(
    differences: Mapping[str, OutputDifference], limits: Mapping[str, float | None]
) -> tuple[Check, ...]:
    checks = limit_checks([difference.as_dict() for difference in differences.values()], limits)
    checked = {check.name for check in checks}
    for name, limit in limits.items():
        if limit is not None and name not in checked:
            raise UsageError(
                f"{_FLAGS[name]} applies to none of the outputs: {', '.join(differences)}"
            )
    return tuple(checks)
