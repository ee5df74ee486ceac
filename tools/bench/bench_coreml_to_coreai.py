"""coreml-to-coreai: fidelity on Apple's CPU runtime, size, speed and memory."""

import json
import shutil
import sys
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from importlib.util import find_spec
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np
from harness import ENCODER, LM, MIB, Bench, Case, Result, Run, main, measure
from models import plain_kl, transformers_logits

import coreml_run
from coreml_to_coreai import child
from coreml_to_coreai.planning.calls import Calls, engine_calls, plain_calls

UNCHECKED = ("--no-verify", "--no-compile")
# The flags of `torchao-ckpt quantize`, if there is a checkpoint to make, and those of the export.
FORMATS: dict[str, tuple[Sequence[str], Sequence[str]]] = {
    "int8": ((), ("--weights", "int8")),
    "int4": ((), ("--weights", "int4")),
    "blockwise": (("--type", "blockwise", "--max-bytes", "95MB"), ()),
    "palette": (("--type", "palette", "--max-bytes", "95MB"), ()),
    "int8-coarse": (("--type", "int8-coarse", "--max-download", "73MB"), ()),
}


def made(path: Path, *command: object) -> Path:
    """The output of a command, unless `--work` has kept it."""
    if not path.exists():
        measure([*command, "-o", path])
    return path


def float16_bundle(bench: Bench) -> Path:
    return made(bench.work / "lm-float16", "coreml-export-llm", "export", LM, *UNCHECKED)


def convert(bench: Bench, source: Path, *flags: object) -> tuple[Run, dict[str, Any], Path]:
    """The installed command. Returns its manifest's results, and the asset."""
    shutil.rmtree(output := bench.work / "coreai", ignore_errors=True)
    run = measure(["coreml-to-coreai", "convert", source, "-o", output, *flags])
    results = json.loads(run.stdout)["results"]
    return run, results, output / results["asset"]


def size(results: dict[str, Any]) -> Result:
    asset, package = results["asset_bytes"], results["package_bytes"]
    return Result("asset / package", asset / package, at_most=1.07, detail=f"{asset / 1e6:.1f} MB")


def on_apples_runtime(bench: Bench, asset: Path, runs: Sequence[Calls]) -> Any:
    return child.call("running:run_widened", asset, runs, doing="running", scratch=bench.work)


def language_model(
    bench: Bench, bundle: Path, reference: Callable[[list[int]], Any], windows: int
) -> Iterator[Result]:
    """Each window is a prefill, a second chunk and two steps."""
    _, results, asset = convert(bench, bundle, "--no-verify")
    rows, function = bench.lm_windows("test", windows), coreml_run.open_package(bundle).function()
    spans = list(pairwise((0, 64, 126, 127, 128)))
    runs = [engine_calls(function, [row[start:stop] for start, stop in spans]) for row in rows]
    found = on_apples_runtime(bench, asset, runs)
    logits = [np.concatenate([call["logits"][0] for call in calls]) for calls in found]
    yield Result(
        "KL", plain_kl(reference, lambda row: logits[rows.index(row)], rows), at_most=0.001
    )
    yield size(results)


def float16(bench: Bench) -> Iterator[Result]:
    """Against transformers."""
    return language_model(bench, float16_bundle(bench), transformers_logits(LM), 4)


def against_source(bench: Bench, bundle: Path) -> Iterator[Result]:
    model = coreml_run.load(bundle, stream=True, every_token=True)
    return language_model(bench, bundle, lambda row: coreml_run.run_row(model, row), 1)


def compressed(name: str) -> Case:
    def case(bench: Bench) -> Iterator[Result]:
        model: object = LM
        bundle, (quantizing, exporting) = bench.work / f"lm-{name}", FORMATS[name]
        if quantizing and not bundle.exists():
            model = made(bench.work / name, "torchao-ckpt", "quantize", LM, *quantizing)
        made(bundle, "coreml-export-llm", "export", model, *UNCHECKED, *exporting)
        return against_source(bench, bundle)

    return case


def w8a8(bench: Bench) -> Iterator[Result]:
    """Its weights are exact, but activations that are rounded to 8 bits amplify any difference."""
    flags = (*bench.only_lm_rows(8), "--no-verify")
    bundle = made(bench.work / "lm-w8a8", "coreml-w8a8", "quantize", float16_bundle(bench), *flags)
    yield from against_source(bench, bundle)
    declared, wide = (coreml_run.load(bundle, precision=p) for p in ("declared", "float32"))
    sides = (partial(coreml_run.run_row, model) for model in (declared, wide))
    yield Result("KL of coreml-run in float32", plain_kl(*sides, bench.lm_windows("test", 1)))


def encoder(bench: Bench) -> Iterator[Result]:
    """Against transformers' mean over the real tokens, whose length does not count."""
    import torch
    from transformers import AutoModel, AutoTokenizer

    flags = ("--seq-len", 64, "--no-verify")
    bundle = made(bench.work / "encoder-64", "coreml-w8a8", "convert", ENCODER, *flags)
    _, results, asset = convert(bench, bundle, "--no-verify")
    shaping = {"padding": "max_length", "max_length": 64, "truncation": True}
    texts = bench.banking_queries("test")[::16]
    batch = AutoTokenizer.from_pretrained(ENCODER)(texts, **shaping, return_tensors="pt")
    with torch.no_grad():
        states = AutoModel.from_pretrained(ENCODER)(**batch).last_hidden_state
    expected = (states * batch["attention_mask"][..., None]).sum(1)
    calls = [{name: x[i : i + 1].numpy() for name, x in batch.items()} for i in range(len(texts))]
    function = coreml_run.open_package(bundle).function()
    (found,) = on_apples_runtime(bench, asset, [plain_calls(function, calls)])
    vectors = torch.from_numpy(np.concatenate([call["embedding"] for call in found]))
    cosines = torch.cosine_similarity(expected.double(), vectors.double())
    least = float(cosines.min())
    yield Result("least cosine", least, at_least=0.9999, detail=f"{least:.7f}, {len(texts)} texts")
    yield size(results)


def speed(bench: Bench) -> Iterator[Result]:
    """Whole processes, best of three, taken in turns."""
    bundle, exports, converts, graphs = bench.work / "timed", [], [], set()
    for _ in range(3):
        shutil.rmtree(bundle, ignore_errors=True)
        exports.append(measure(["coreml-export-llm", "export", LM, "-o", bundle, *UNCHECKED]))
        run, _, asset = convert(bench, bundle, "--no-verify")
        converts.append(run)
        described = json.loads((asset / "metadata.json").read_text()) | {"creationDate": None}
        graphs.add(((asset / "main.hash").read_bytes(), json.dumps(described)))
    ours, theirs = (min(run.seconds for run in runs) for runs in (converts, exports))
    yield Result("time / export", ours / theirs, 1, detail=f"{ours:.1f} s, {theirs:.1f} s")
    yield Result("different assets of three", len(graphs), at_most=1)
    yield Result("peak MiB", converts[0].peak_bytes / MIB)
    checked, *_ = convert(bench, bundle, "--max-total-kl", "none")
    yield Result("seconds with the check", checked.seconds)
    yield Result("peak MiB with the check", checked.peak_bytes / MIB)


if __name__ == "__main__":
    if find_spec("coreai") is None:
        print("skipped: coreai-core has no wheel for this system")
        sys.exit()
    formats = {name: compressed(name) for name in FORMATS}
    main({"float16": float16, **formats, "w8a8": w8a8, "encoder": encoder, "speed": speed})
