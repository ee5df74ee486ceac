"""Running a package over data, and saving or summarising what it gives."""

from __future__ import annotations

import json
import os
import zipfile
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from coreml_run.engine.backends import check_backend, load
from coreml_run.errors import PackageError, RunError
from coreml_run.feeding.samples import DataLike, Samples, as_samples
from coreml_run.feeding.session import run_calls
from coreml_run.feeding.tokens import token_layout
from coreml_run.mlpackage import metadata
from coreml_run.mlpackage.graph import Function
from coreml_run.mlpackage.package import Package, PackageLike, open_package
from manifest_common.artifacts import inputs
from manifest_common.artifacts.output import Output
from manifest_common.artifacts.rows import Row
from manifest_common.errors import UsageError
from manifest_common.manifest import Manifest, plain
from manifest_common.terminal.console import track


@dataclass(frozen=True)
class Prediction:
    sample: str
    """Where the sample came from."""
    outputs: dict[str, Any]

    def to_json(self) -> dict[str, Any]:
        """The outputs as JSON values. An image becomes its pixels, and NaN or infinity null."""
        return {name: _json_value(value) for name, value in self.outputs.items()}


def predict(
    package: PackageLike,
    data: DataLike | Samples | Sequence[DataLike],
    *,
    function: str | None = None,
    backend: str = "torch",
    device: str = "cpu",
    compute_units: str = "auto",
    samples: int | None = None,
    resize: str = "crop",
    keep_state: bool = False,
    top_k: int | None = None,
) -> Predictions:
    """Predict each sample of the data, lazily: iterate over the result, or save it.

    Each sample gets a fresh state, unless `keep_state` carries one through named inputs.
    `top_k` keeps only the highest scores along the last axis of each output.
    """
    check_backend(backend, device, compute_units)
    if min(n for n in (samples, top_k, 1) if n is not None) < 1:
        raise UsageError("--samples and --top-k must be at least 1")
    package = open_package(package)
    specs = [data] if isinstance(data, str | os.PathLike | Samples) else data
    graph = package.function(function)
    if keep_state and not graph.states:
        raise UsageError(f"--keep-state is for a stateful model, and {package.name} has no state")
    if top_k and not any(_holds_scores(graph, name) for name in graph.outputs):
        raise UsageError(f"--top-k needs scores, and no output of {package.name} holds any")
    sources = [as_samples(spec, package, function, resize) for spec in specs]
    if keep_state and any(source.tokens for source in sources):
        raise UsageError("--keep-state is for named inputs; each token row is its own sequence")
    runtime = {"backend": backend, "device": device, "compute_units": compute_units}
    return Predictions(package, function, sources, runtime, samples, resize, keep_state, top_k)


@dataclass(frozen=True)
class Predictions(Iterable[Prediction]):
    """Predictions that are made as they are asked for, so memory does not grow with the data."""

    package: Package
    function: str | None
    sources: list[Samples]
    runtime: dict[str, Any]
    limit: int | None
    resize: str
    keep_state: bool
    top_k: int | None

    def __len__(self) -> int:
        total = sum(map(len, self.sources))
        return min(total, self.limit or total)

    def __iter__(self) -> Iterator[Prediction]:
        model = load(self.package, self.function, **self.runtime)
        labels = _labels(self.package) if self.top_k else []
        kept = model.make_state() if self.keep_state else None
        tokens = any(source.tokens for source in self.sources)
        layout = token_layout(self.package, self.function) if tokens else None
        places = ((source, index) for source in self.sources for index in range(len(source)))
        for _, (source, index) in zip(range(len(self)), places, strict=False):
            sample, state = source[index], kept or model.make_state()
            try:
                if isinstance(sample, Row):
                    assert layout is not None
                    outputs = run_calls(model, layout.calls(sample), state)
                else:
                    outputs = model.predict(sample, state)
            except RunError as error:
                raise RunError(f"{source.label(index)}: {error}") from error
            if self.top_k:
                outputs = {name: _top(value, self.top_k, labels) for name, value in outputs.items()}
            yield Prediction(source.label(index), outputs)

    def save(self, output: DataLike, *, force: bool = False) -> Manifest:
        """Write an `.npz` with the keys `<sample index>/<output>`, or JSON Lines."""
        suffix = Path(output).suffix.lower()
        if suffix not in (".npz", ".jsonl") or (suffix == ".npz" and self.top_k):
            raise UsageError("the output must end in .jsonl, or in .npz when --top-k is not given")
        model = self.package.bundle.path if self.package.bundle else self.package.path
        read = [model, *(source.path for source in self.sources)]
        with Output(output, "predictions", force=force, inputs=read) as out:
            write = _write_npz if suffix == ".npz" else _write_json_lines
            write(out.staging, track(self, "Predicting", len(self)))
            described = [inputs.describe("model", model)] if model else []
            names = ("function", "resize", "keep_state", "top_k")
            return out.publish(
                "coreml-run",
                inputs=[*described, *(source.source for source in self.sources)],
                options=self.runtime | {name: getattr(self, name) for name in names},
                libraries=["coremltools", "torch"],
                results={"samples": len(self)},
            )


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


def _labels(package: Package) -> list[str]:
    """The class names. Those that several classes share get the index too: `other (2)`."""
    try:
        labels = json.loads(package.metadata.get(metadata.LABELS, "[]"))
    except (ValueError, RecursionError):
        labels = None
    if not isinstance(labels, list):
        raise PackageError(f"{package.name}: the metadata {metadata.LABELS} is not a JSON list")
    names = [str(label) for label in labels]
    while len(counts := Counter(names)) < len(names):
        names = [f"{name} ({i})" if counts[name] > 1 else name for i, name in enumerate(names)]
    return names
