"""coreml-to-coreai: fidelity on Apple's CPU runtime, size, speed and memory."""

import json
import shutil
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from importlib.util import find_spec
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np
from harness import ENCODER, LM, Bench, Case, Run, Skipped, measure
from models import plain_kl, transformers_logits
from results import Result, ratio
from small_models import export, fitted, float16_bundle

import coreml_run
from coreml_to_coreai import child
from coreml_to_coreai.planning.calls import Calls, engine_calls, plain_calls

BUDGETS = {"blockwise": 95, "palette": 95, "int8-coarse": 73}


def convert(bench: Bench, source: Path, *flags: object) -> tuple[Run, dict[str, Any], Path]:
    """The installed command. Returns its manifest's results, and the asset."""
    if find_spec("coreai") is None:
        raise Skipped("coreai-core has no wheel for this system")
    shutil.rmtree(output := bench.work / "coreai", ignore_errors=True)
    run = measure(["coreml-to-coreai", "convert", source, "-o", output, *flags])
    results = json.loads(run.stdout)["results"]
    return run, results, output / results["asset"]


def size(results: dict[str, Any]) -> Result:
    asset, package = results["asset_bytes"] / 1e6, results["package_bytes"] / 1e6
    return ratio("Size", asset, package, "MB", 1.07)


def on_apples_runtime(bench: Bench, asset: Path, runs: Sequence[Calls]) -> Any:
    return child.call("running:run_widened", asset, runs, doing="running", scratch=bench.work)


def language_model(
    bench: Bench, name: str, bundle: Path, reference: Callable[[list[int]], Any], windows: int
) -> Iterator[Result]:
    """Each window is a prefill, a second chunk and two steps."""
    _, results, asset = convert(bench, bundle, "--no-verify")
    rows, function = bench.lm_windows("test", windows), coreml_run.open_package(bundle).function()
    spans = list(pairwise((0, 64, 126, 127, 128)))
    runs = [engine_calls(function, [row[start:stop] for start, stop in spans]) for row in rows]
    found = on_apples_runtime(bench, asset, runs)
    logits = [np.concatenate([call["logits"][0] for call in calls]) for calls in found]
    kl = plain_kl(reference, lambda row: logits[rows.index(row)], rows)
    yield Result(name, kl, at_most=0.001)
    yield size(results)


def float16(bench: Bench) -> Iterator[Result]:
    name = "KL from transformers"
    return language_model(bench, name, float16_bundle(bench), transformers_logits(LM), 4)


def against_source(bench: Bench, bundle: Path) -> Iterator[Result]:
    model = coreml_run.load(bundle, stream=True, every_token=True)
    reference = partial(coreml_run.run_row, model)
    return language_model(bench, "KL", bundle, reference, 1)


def compressed(kind: str, bench: Bench) -> Iterator[Result]:
    bundle = bench.work / "bundle"
    if kind in BUDGETS:
        export(fitted(bench, kind, BUDGETS[kind]), bundle)
    else:
        export(LM, bundle, "--weights", kind)
    return against_source(bench, bundle)


def w8a8(bench: Bench) -> Iterator[Result]:
    """Its weights are exact, but activations that are rounded to 8 bits amplify any difference."""
    bundle, flags = bench.work / "bundle", (*bench.only_lm_rows(8), "--no-verify")
    measure(["coreml-w8a8", "quantize", float16_bundle(bench), *flags, "-o", bundle])
    yield from against_source(bench, bundle)
    declared, wide = (coreml_run.load(bundle, precision=p) for p in ("declared", "float32"))
    sides = (partial(coreml_run.run_row, model) for model in (declared, wide))
    name = "KL of its source in float32"
    yield Result(name, plain_kl(*sides, bench.lm_windows("test", 1)))


def encoder(bench: Bench) -> Iterator[Result]:
    """Against transformers' mean over the real tokens, whose length does not count."""
    import torch
    from transformers import AutoModel, AutoTokenizer

    flags = ("--seq-len", 64, "--no-verify")
    bundle = bench.made("minilm-64", "coreml-w8a8", "convert", ENCODER, *flags)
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
    name = f"MiniLM: least cosine of {len(texts)} queries"
    yield Result(name, float(cosines.min()), at_least=0.9999)
    yield size(results)


def speed(bench: Bench) -> Iterator[Result]:
    """Whole processes, best of three, taken in turns."""
    bundle, exports, converts, graphs = bench.work / "timed", [], [], set()
    for _ in range(3):
        exports.append(export(LM, bundle)[0])
        run, _, asset = convert(bench, bundle, "--no-verify")
        converts.append(run)
        described = json.loads((asset / "metadata.json").read_text()) | {"creationDate": None}
        graphs.add(((asset / "main.hash").read_bytes(), json.dumps(described)))
    ours, theirs = (min(run.seconds for run in runs) for runs in (converts, exports))
    checked, *_ = convert(bench, bundle, "--max-total-kl", "none")
    yield ratio("Unchecked time, over an export's", ours, theirs, "s", 1)
    yield Result("Distinct assets from three runs", len(graphs), at_most=1)
    yield Result("Checked time", checked.seconds, "s")
    yield Result("Checked peak", checked.mib, "MiB", detail=f"{converts[0].mib:.0f} without")


CASES = {
    "float16": Case(float16, headline=True),
    **{kind: Case(partial(compressed, kind)) for kind in ("int8", "int4", *BUDGETS)},
    "w8a8": Case(w8a8),
    "encoder": Case(encoder),
    "speed": Case(speed, alone=True),
}
