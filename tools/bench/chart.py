"""Size against true loss for each way to make SmolLM2 small, and the README's chart of it."""

import importlib.util
import json
import shutil
from collections.abc import Callable, Iterator
from dataclasses import asdict, dataclass
from pathlib import Path

import coreai_presets
import llama_cpp
from budgets import BLOCKWISE, COARSE, PALETTE, exported, on_package, on_protocols, quantize
from harness import LM, Bench, Result, measure
from models import transformers_logits

from ckpt_run.tokenizer.bundling import bytes_beside_package
from ckpt_run.tokenizer.loading import ModelTokenizer
from manifest_common.disk.hashing import hash_path
from manifest_common.model.source import locate_model

CHART = Path(__file__).parents[2] / "docs/size-against-loss.svg"
QUESTIONS = ("What is the capital of France?", "Why is the sky blue? Answer in one sentence.")
# A series' colour and marker. The colours are Okabe and Ito's, for readers who are colour-blind.
STYLES = {
    "Corefit blockwise": ("#000000", "o"),
    "Corefit palettes": ("#0072B2", "o"),
    "Corefit int8-coarse, zipped": ("#56B4E9", "o"),
    "Corefit int4": ("#009E73", "s"),
    "llama.cpp": ("#E69F00", "^"),
    "coremltools palettes": ("#D55E00", "D"),
    "coreai-opt presets": ("#CC79A7", "v"),
}
_UNJOINED = ("Corefit int4", "coreai-opt presets")  # their points are different methods
BUDGETS = {
    "Corefit blockwise": (BLOCKWISE, (82, 95)),
    "Corefit palettes": (PALETTE, (65, 75, 95)),
    "Corefit int8-coarse, zipped": (COARSE, (73,)),
}


@dataclass(frozen=True)
class Point:
    series: str
    label: str
    bytes: int
    kl: dict[str, float]
    answers: tuple[str, ...] = ()


def _ours(bench: Bench, series: str, label: str, checkpoint: object, *flags: object) -> Point:
    kl, bundle = exported(bench, LM, checkpoint, *flags)[0], bench.work / "bundle"
    ask = ["coreml-export-llm", "generate", bundle, "--max-new-tokens", 40, "--json"]
    answers = tuple(json.loads(measure([*ask, text]).stdout)["text"] for text in QUESTIONS)
    size = hash_path(bundle.with_suffix(".zip") if "--zip" in flags else bundle).bytes
    return Point(series, label, size, kl, answers)


def _budgets(bench: Bench) -> Iterator[Point]:
    for series, (flags, sizes) in BUDGETS.items():
        for megabytes in sizes:
            folder = bench.work / f"{flags[1]}-{megabytes}"
            if not folder.exists():  # an earlier case may have made it
                quantize(LM, folder, *flags, f"{megabytes}MB", "--max-total-kl", "none")
            zipped = ["--zip"] if flags == COARSE else []
            yield _ours(bench, series, f"{megabytes} MB", folder, *zipped)


def _int4(bench: Bench) -> Iterator[Point]:
    yield _ours(bench, "Corefit", "float16", LM)  # for its answers, and not drawn
    if not (folder := bench.work / "int4-gptq").exists():
        flags = ("--type", "int4-weight-only", "--group-size", 32, "--embeddings", "int8")
        quantize(LM, folder, *flags, *bench.only_lm_rows(128))
    yield _ours(bench, "Corefit int4", "calibrated", folder)
    yield _ours(bench, "Corefit int4", "rounded", LM, "--weights", "int4")


def _coremltools(bench: Bench) -> Iterator[Point]:
    """`palettize_weights` on every matrix of our float16 package: k-means for each 32 rows."""
    import coremltools as ct
    from coremltools.optimize import coreml as optimize

    bundle, small = bench.work / "bundle", bench.work / "palettized.mlpackage"
    flags = ("-o", bundle, "--force", "--no-verify", "--no-compile")
    measure(["coreml-export-llm", "export", LM, *flags])
    package = next(bundle.glob("*.mlpackage"))
    beside = hash_path(bundle).bytes - hash_path(package).bytes
    model = ct.models.MLModel(str(package), skip_model_load=True)
    matrices = [
        name
        for name, weight in optimize.get_weights_metadata(model).items()
        if any(op.op_type == "linear" for op in weight.child_ops)
    ]
    for bits in (4, 6):
        each = optimize.OpPalettizerConfig("kmeans", bits, granularity="per_grouped_channel")
        config = optimize.OptimizationConfig(op_name_configs=dict.fromkeys(matrices, each))
        optimize.palettize_weights(model, config).save(str(small))
        size = hash_path(small).bytes + beside
        yield Point("coremltools palettes", f"{bits} bits", size, on_package(bench, LM, small))


def _llama_cpp(bench: Bench) -> Iterator[Point]:
    for kind in ("IQ3_XS", "IQ4_XS", "Q4_K_M", "Q5_K_M"):
        model, size = llama_cpp.quantized(bench, locate_model(LM).folder, kind)
        yield Point("llama.cpp", kind, size, on_protocols(bench, LM, transformers_logits(model)))


def _coreai(bench: Bench) -> Iterator[Point]:
    """Each is given the files that our bundle has beside its package."""
    beside = bytes_beside_package(ModelTokenizer(locate_model(LM)))
    for preset in coreai_presets.PRESETS:
        model, size = coreai_presets.compressed(preset)
        kl = on_protocols(bench, LM, transformers_logits(model))
        yield Point("coreai-opt presets", preset, size + beside, kl)


def _kept(bench: Bench, source: Callable[[Bench], Iterator[Point]]) -> list[Point]:
    """Points stay in the work folder, so that a run with `--work` goes on where another ended."""
    path = bench.work / f"points{source.__name__}.json"
    if not path.exists():
        path.write_text(json.dumps([asdict(point) for point in source(bench)]))
    return [Point(**point) for point in json.loads(path.read_text())]


def draw(points: list[Point]) -> None:
    import matplotlib as mpl
    from matplotlib.figure import Figure

    figure = Figure((7.6, 4.4), layout="constrained")
    axes = figure.subplots()
    for series, (colour, marker) in STYLES.items():
        own = [point for point in points if point.series == series]
        if not own:
            continue
        x, y = [p.bytes / 1e6 for p in own], [p.kl["LM"] for p in own]
        line = "" if series in _UNJOINED else "-"
        axes.plot(x, y, color=colour, marker=marker, linestyle=line, label=series)
        for point, place in zip(own, zip(x, y, strict=True), strict=True):
            side = -1 if series in ("Corefit palettes", "llama.cpp", "coreai-opt presets") else 1
            axes.annotate(
                point.label,
                place,
                (6 * side, 6 * side),
                textcoords="offset points",
                ha="right" if side < 0 else "left",
                va="center",
                color=colour,
                fontsize=8,
            )
    axes.set_yscale("log")
    axes.yaxis.set_major_locator(mpl.ticker.LogLocator(subs=(1, 2, 5)))
    axes.yaxis.set_major_formatter("{x:g}")
    axes.margins(0.1)
    axes.set_title("SmolLM2-135M-Instruct: smaller is to the left, better is lower", loc="left")
    axes.set(
        xlabel="MB of the whole bundle, its zip, or the GGUF file",
        ylabel="KL to the original, on WikiText-2",
    )
    axes.grid(alpha=0.25)
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False)
    with mpl.rc_context({"svg.fonttype": "none", "svg.hashsalt": "corefit"}):
        figure.savefig(CHART, metadata={"Date": None, "Creator": None})


def size_against_loss(bench: Bench) -> Iterator[Result]:
    points = [*_kept(bench, _budgets), *_kept(bench, _int4), *_kept(bench, _coremltools)]
    if importlib.util.find_spec("coreai_opt"):
        points += _kept(bench, _coreai)
    else:
        print("coreai-opt is not installed, so its presets are left out")
    if shutil.which("llama-quantize"):
        points += _kept(bench, _llama_cpp)
        draw(points)
    else:
        print("llama.cpp is not installed, so it is left out and the chart is not drawn")
    for point in points:
        name = f"{point.series}, {point.label}"
        for answer in point.answers:
            print(f"{name}: {answer!r}")
        for protocol, kl in point.kl.items():
            yield Result(f"{name}: {protocol} KL", kl, detail=f"{point.bytes / 1e6:.1f} MB")
