"""Running a package over data, and saving or summarising what it gives."""

from __future__ import annotations

import json
import os
import sys
import zipfile
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from ckpt_run import row_marks
from ckpt_run.asking.flags import takes
from ckpt_run.records.options import ReadOptions
from ckpt_run.sources.resolving import OpenSource
from ckpt_run.sources.texts import read_texts
from ckpt_run.tokenizer.chat import load_template
from coreml_run.engine.backends import check_backend, load
from coreml_run.engine.runner import Runner
from coreml_run.errors import RunError
from coreml_run.feeding.samples import DataLike, Samples, as_samples, read_samples
from coreml_run.feeding.session import run_rows
from coreml_run.feeding.texts import SpooledRecords, given_texts, open_texts
from coreml_run.feeding.tokens import takes_tokens, token_layout
from coreml_run.mlpackage.graph import Function
from coreml_run.mlpackage.package import Package, open_package
from coreml_run.options import Predict
from coreml_run.tasks.answers import Answerer
from coreml_run.tasks.heads import distinct, saved_labels
from manifest_common.artifacts import inputs
from manifest_common.artifacts.output import Output
from manifest_common.artifacts.rows import Row
from manifest_common.errors import InputError, UsageError
from manifest_common.manifest import Input, Manifest, plain
from manifest_common.terminal.console import track, warn

_FORMAT_NAMES: dict[Any, Any] = {"lines": "text", "jsonl": "json"}


@dataclass(frozen=True)
class Prediction:
    sample: str
    """Where the sample came from."""
    outputs: dict[str, Any]

    def to_json(self) -> dict[str, Any]:
        """The outputs as JSON values. An image becomes its pixels, and NaN or infinity null."""
        return {name: _json_value(value) for name, value in self.outputs.items()}


class _EveryRecord(ReadOptions):
    every_record = True
    tool = "coreml-run"


@takes(Predict)
def predict(asked: Predict) -> Predictions:
    """Predict each sample of the data, lazily: iterate over the result, or save it.

    An encoder also answers `texts`, each a string or a pair, or the texts in the files of `data`.
    Each sample gets a fresh state, unless `keep_state` carries one through named inputs.
    `top_k` keeps only the highest scores along the last axis of each output.
    """
    check_backend(asked.backend, asked.device, asked.compute_units)
    data, function, samples = asked.data, asked.function, asked.samples
    top_k, keep_state, resize = asked.top_k, asked.keep_state, asked.resize
    specs = [data] if isinstance(data, str | os.PathLike | Samples) else list(data)
    texts = [asked.texts] if isinstance(asked.texts, str) else asked.texts
    if bool(specs) == bool(texts):
        raise UsageError("give either --text or --data")
    prompts = asked.prompt.split(",") if isinstance(asked.prompt, str) else list(asked.prompt)
    reading = _EveryRecord(
        format=_FORMAT_NAMES.get(asked.text_format, asked.text_format),
        encoding=asked.encoding,
        text_column=asked.text_column,
        ignore_column=asked.ignore_column,
        template=asked.template,
    )
    for_files = reading != _EveryRecord()
    if texts and for_files:
        raise UsageError("--format, --encoding, --template and the column options are for --data")
    package, tokenizer = open_package(asked.package), asked.tokenizer
    graph = package.function(function)
    if keep_state and not graph.states:
        raise UsageError(f"--keep-state is for a stateful model, and {package.name} has no state")
    if top_k and not any(_holds_scores(graph, name) for name in graph.outputs):
        raise UsageError(f"--top-k needs scores, and no output of {package.name} holds any")

    runtime: dict[str, Any] = {
        name: getattr(asked, name) for name in ("backend", "device", "compute_units")
    }
    model = partial(load, package, function, **runtime)
    options = runtime | {
        "function": function,
        "resize": resize,
        "keep_state": keep_state,
        "top_k": top_k,
    }
    for_text = bool(for_files or prompts or tokenizer)
    reads_text = for_text or takes_tokens(package, function)

    def opened(spec: DataLike | Samples) -> OpenSource | Samples:
        if reads_text and not isinstance(spec, Samples):
            found = open_texts(spec, graph.inputs, reading)
            if isinstance(found, OpenSource):
                return found
            if found is not None:
                return read_samples(found, package, function, resize=resize)
        return as_samples(spec, package, function, resize)

    sources = list(map(opened, specs))
    written = [source for source in sources if isinstance(source, OpenSource)]
    ready = [source for source in sources if isinstance(source, Samples)]
    if ready and (written or for_text):
        raise UsageError(f"{ready[0].name} is no text, so it cannot go with texts or their options")
    if texts or written:
        if resize != "crop":
            raise UsageError("--resize is for images, not for text")
        answerer = Answerer(package, function, tokenizer, prompts, top_k)
        if texts:
            given, described = given_texts(texts)
            records, read = SpooledRecords(map(answerer.as_taken, given[:samples])), [described]
        else:
            records = _checked_records(written, reading, answerer, samples)
            read = [source.describe("evaluation") for source in written]
        if tokenizer:
            read.append(answerer.encoder.tokenizer.describe())
        options |= {
            "format": asked.text_format,
            "text_column": reading.text_column,
            "prompt": prompts,
        }
        options |= {"ignore_column": reading.ignore_column, "encoding": asked.encoding}
        make = partial(_answers, model, answerer, records)
        are_arrays = answerer.head.task != "classify-tokens"
        return Predictions(package, records.count, make, read, options, are_arrays)
    if keep_state and any(source.tokens for source in ready):
        raise UsageError("--keep-state is for named inputs; each token row is its own sequence")
    for source in ready:
        _require_every_record(source, package, function)
    count = min(sum(map(len, ready)), samples or sys.maxsize)
    read = [source.source for source in ready]
    make = partial(_outputs, model, ready, count, keep_state, top_k)
    return Predictions(package, count, make, read, options, not top_k)


@dataclass(frozen=True)
class Predictions(Iterable[Prediction]):
    """Predictions that are made as they are asked for, so memory does not grow with the data."""

    package: Package
    count: int
    make: Callable[[], Iterator[Prediction]]
    read: list[Input]
    options: dict[str, Any]
    are_arrays: bool

    def __len__(self) -> int:
        return self.count

    def __iter__(self) -> Iterator[Prediction]:
        return self.make()

    def save(self, output: DataLike, *, force: bool = False) -> Manifest:
        """Write an `.npz` with the keys `<sample index>/<output>`, or JSON Lines."""
        suffix = Path(output).suffix.lower()
        if suffix not in (".npz", ".jsonl") or (suffix == ".npz" and not self.are_arrays):
            raise UsageError(
                "the output must end in .jsonl, or in .npz when it is neither --top-k nor the "
                "spans of a text"
            )
        model = self.package.bundle.path if self.package.bundle else self.package.path
        protected = [model, *(item.path for item in self.read if item.role != "tokenizer")]
        with Output(output, "predictions", force=force, inputs=protected) as out:
            write = _write_npz if suffix == ".npz" else _write_json_lines
            write(out.staging, track(self, "Predicting", len(self)))
            described = [inputs.describe("model", model)] if model else []
            return out.publish(
                "coreml-run",
                inputs=[*described, *self.read],
                options=self.options,
                libraries=["coremltools", "torch"],
                results={"samples": len(self)},
            )


def _require_every_record(source: Samples, package: Package, function: str | None) -> None:
    """Answers are matched with records by their order."""
    marks = row_marks.marks_of(source.source, source.rows) - {row_marks.TRUNCATED}
    if not marks:
        return
    problem = f"the rows of {source.name} {row_marks.fault(marks)}"
    if not (takes_tokens(package, function) and token_layout(package, function).is_language_model):
        raise InputError(f"{problem}; for an answer to every record, give --data the text itself")
    # A language model takes no text, so a file of any rows is run as it is.
    if source.path is None:
        raise InputError(
            f"{problem}; {row_marks.how_to_rebuild(marks)}. "
            "To run just these rows, save them and give --data the file"
        )


def _outputs(
    loaded: Callable[[], Runner],
    sources: list[Samples],
    count: int,
    keep_state: bool,
    top_k: int | None,
) -> Iterator[Prediction]:
    model = loaded()
    labels = distinct(saved_labels(model.package)) if top_k else []
    kept = model.make_state() if keep_state else None
    tokens = any(source.tokens for source in sources)
    places = ((source, index) for source in sources for index in range(len(source)))
    samples = islice((source[i] for source in sources for i in range(len(source))), count)
    of_rows = run_rows(model, (s for s in samples if isinstance(s, Row))) if tokens else iter(())
    for source, index in islice(places, count):
        try:
            if isinstance(sample := source[index], Row):
                outputs = next(of_rows)
            else:
                outputs = model.predict(sample, kept or model.make_state())
        except RunError as error:
            raise RunError(f"{source.label(index)}: {error}") from error
        if top_k:
            outputs = {name: _top(value, top_k, labels) for name, value in outputs.items()}
        yield Prediction(source.label(index), outputs)


def _checked_records(
    sources: list[OpenSource], options: ReadOptions, answerer: Answerer, limit: int | None
) -> SpooledRecords:
    """A record that cannot be answered is refused before the first answer is given."""
    can_chat = load_template(answerer.encoder.tokenizer) is not None
    found = read_texts(sources, options, can_chat, limit)
    records = SpooledRecords(map(answerer.as_taken, found))
    if not records.count:
        raise InputError(f"{sources[0].name} holds no texts")
    return records


def _answers(
    loaded: Callable[[], Runner], answerer: Answerer, records: SpooledRecords
) -> Iterator[Prediction]:
    answers = answerer.answers(loaded(), records)
    counts: Counter[str] = Counter()
    first: dict[str, str] = {}
    for record in records:
        try:
            answer = next(answers)
        except RunError as error:
            raise RunError(f"{record.where}: {error}") from error
        remarks = []
        if answer["cut"]:
            remarks.append(f"cut to {answerer.length:,} tokens")
        if not all(map(str.strip, (*record.texts, *record.pair))):
            remarks.append("blank, and answered all the same")
        for remark in remarks:
            counts[remark] += 1
            first.setdefault(remark, record.where)
        if record.line:
            answer["line"] = record.line
        yield Prediction(record.where, answer)
    for remark, number in counts.items():
        warn(f"{number:,} of {records.count:,} texts {remark}; the first is {first[remark]}")


def _write_json_lines(path: Path, predictions: Iterable[Prediction]) -> None:
    with path.open("w", encoding="utf-8", newline="\n") as file:
        file.writelines(json.dumps(prediction.to_json()) + "\n" for prediction in predictions)


def _write_npz(path: Path, predictions: Iterable[Prediction]) -> None:
    with zipfile.ZipFile(path, "w") as archive:
        for index, prediction in enumerate(predictions):
            for name, array in _flattened(prediction.outputs):
                # A ZipInfo made by hand has a fixed date, so the bytes depend on the content alone.
                entry = zipfile.ZipInfo(f"{index}/{name}.npy")
                with archive.open(entry, "w", force_zip64=True) as file:
                    np.save(file, np.asarray(array), allow_pickle=False)


def _flattened(outputs: Mapping[str, Any]) -> Iterator[tuple[str, Any]]:
    for name, value in outputs.items():
        if isinstance(value, dict):
            yield name, list(value.values())
            yield f"{name}/labels", list(value)
        else:
            yield name, value


def _json_value(value: Any) -> Any:
    if isinstance(value, Image.Image):
        value = np.asarray(value)
    if isinstance(value, np.ndarray) and np.isfinite(value).all():
        return value.tolist()
    return plain(value)


def _holds_scores(graph: Function, output: str) -> bool:
    kind = graph.outputs[output].kind
    return kind == "dictionary" or (kind == "array" and graph.types[output].dtype.startswith("fp"))


def _top(value: Any, count: int, labels: list[str]) -> Any:
    """The highest scores of each vector, as {label or index: score}, best first."""
    names: Sequence[Any]
    if isinstance(value, dict):
        names, value = list(value), np.array(list(value.values()))
    elif not isinstance(value, np.ndarray) or value.dtype.kind != "f":
        return value
    elif value.ndim > 1:
        return [_top(row, count, labels) for row in value]
    else:
        names = labels if len(labels) == len(value) else range(len(value))
    # NaN leads, so that a broken output is not cut out of sight.
    order = np.argsort(np.where(np.isnan(value), -np.inf, -value), kind="stable")
    return {names[i]: float(value[i]) for i in order[:count]}
