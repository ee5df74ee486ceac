"""coreml-w8a8: fidelity, int8 share, size, time and memory, measured on saved packages.

The `resnet` case crops the photographs that ship with scikit-image, so it needs that package.
"""

import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
from encoder_budgets import broken_rules, small_embedder, small_reranker, small_tagger
from encoder_families import REAL, families
from encoder_tasks import TAGGER
from harness import (
    CLASSIFIER,
    ENCODER,
    LM,
    MIB,
    Bench,
    Case,
    Run,
    Skipped,
    best_times,
    measure,
    write_rows,
)
from models import load_lm
from results import Result, ratio
from small_models import export

from coreml_run import LogitMetrics, Model, cosine, import_coremltools, run_row
from manifest_common import read_rows

RESNET = "microsoft/resnet-50"
LM_CALIBRATION_ROWS = (16, 64, 128)
OTHER_RECIPES = ("minmax", "coremltools", "weights-only")
PHOTOS = {
    "calibration": "astronaut.png coffee.png rocket.jpg brick.png ihc.png coins.png grass.png",
    "evaluation": "chelsea.png motorcycle_left.png camera.png gravel.png",
}


@dataclass(frozen=True)
class Job:
    source: Path
    calibration: Path
    evaluation: Path

    @property
    def output(self) -> Path:
        return self.source.with_stem(f"{self.source.stem}-w8a8")

    def quantize(self) -> tuple[Run, dict[str, Any]]:
        data = ["--calib", self.calibration, "--samples", 0, "--eval", self.evaluation]
        command = ["coreml-w8a8", "quantize", self.source, *data, "-o", self.output]
        run = measure([*command, "--force"])
        return run, json.loads(run.stdout)["results"]

    def unverified(self, recipe: str) -> dict[str, Any]:
        """For a recipe that may miss the limits. The caller measures the result."""
        command = ["coreml-w8a8", "quantize", self.source]
        command += [] if recipe == "weights-only" else ["--calib", self.calibration, "--samples", 0]
        run = measure([*command, "--recipe", recipe, "--no-verify", "-o", self.output, "--force"])
        return json.loads(run.stdout)["results"]


def token_rows(path: Path) -> list[list[int]]:
    return [row.input_ids for row in read_rows(path)]


def encoder_job(bench: Bench, model: str, train: Sequence[str], test: Sequence[str]) -> Job:
    name = model.rpartition("/")[2].replace(".", "-")
    source = bench.work / f"{name}.mlpackage"
    flags = ["--seq-len", 64, "--target", "neural-engine", "--no-verify"]
    flags += ["--task", "embed"] if model in REAL.values() else []
    measure(["coreml-w8a8", "convert", model, *flags, "-o", source])
    encode = partial(transformers.AutoTokenizer.from_pretrained(model), truncation=True)
    files = [
        write_rows(bench.work / f"{name}-{part}.jsonl", encode(texts, max_length=64)["input_ids"])
        for part, texts in (("train", list(train)), ("test", list(test)))
    ]
    return Job(source, *files)


def minilm_job(bench: Bench) -> Job:
    return encoder_job(bench, ENCODER, *map(bench.banking_queries, ("train", "test")))


def lm_job(bench: Bench, interface: str, rows: int = 64) -> Job:
    source = bench.work / f"smollm2-{interface}"
    if not source.exists():
        context = ["--context", 128] if interface == "logits" else []
        export(LM, source, "--interface", interface, *context)
    return Job(source, bench.lm_rows("valid", rows), bench.lm_rows("test", 16))


@torch.inference_mode()
def forward(model: Any, rows: list[list[int]], length: int) -> None:
    """One float32 pass, in the package's own shape: a row at a time, padded to `length`."""
    for row in rows:
        ids = torch.tensor([row + [0] * (length - len(row))])
        model(input_ids=ids, attention_mask=(torch.arange(length) < len(row))[None].long())


def timings(job: Job, run: Run, model: Any, length: int) -> Iterator[Result]:
    from coreml_w8a8.measuring.calibration import open_data
    from coreml_w8a8.measuring.execution import Runner
    from coreml_w8a8.measuring.ranges import measure_ranges
    from coreml_w8a8.planning.run_plan import make_plan
    from coreml_w8a8.planning.source import open_source
    from coreml_w8a8.policy import Policy

    source = open_source(job.source)
    sites, data = make_plan(source, Policy()).all_sites, open_data(job.calibration, source, "data")
    runner, rows = Runner(source.package, []), token_rows(job.calibration)
    measure_ranges(runner, sites, data.part([0]))  # Both sides load their weights untimed.
    forward(model, rows[:1], length)
    ours, theirs, rest = best_times(
        lambda: measure_ranges(runner, sites, data.whole()),
        lambda: forward(model, rows, length),
        lambda: forward(model, token_rows(job.evaluation), length),
        repeats=1,
    )
    yield ratio("Statistics, in forward passes", ours, theirs, "s", 2)
    yield ratio("The whole command", run.seconds, theirs + rest, "s", 20)


def encoder(bench: Bench) -> Iterator[Result]:
    job = minilm_job(bench)
    run, results = job.quantize()
    yield Result("MiniLM: cosine", results["fidelity"]["cosine"], at_least=0.997)
    yield Result("int8 share", results["int8_share"], "%", at_least=0.9, detail=shape(results))
    yield Result("Size", results["size"]["bytes"] / MIB, "MiB", at_most=25)
    yield broken_rules(job.output)
    yield from timings(job, run, transformers.AutoModel.from_pretrained(ENCODER), 64)


def encoder_recipes(bench: Bench) -> Iterator[Result]:
    job = minilm_job(bench)

    def embed(path: Path) -> list[np.ndarray]:
        return list(map(partial(run_row, Model(path)), token_rows(job.evaluation)))

    expected = embed(job.source)
    for recipe in OTHER_RECIPES:
        detail = shape(job.unverified(recipe))
        value = float(cosine(expected, embed(job.output)).mean())
        yield Result(f"Cosine of `{recipe}`", value, detail=detail)


def shape(results: dict[str, Any]) -> str:
    shares = f"share {results['int8_share']:.1%}, paired {results['paired_share']:.1%}"
    return f"{shares}, {results['size']['package_bytes'] / MIB:.1f} MiB"


@torch.inference_mode()
def reference_logits(job: Job, reference: Any) -> list[np.ndarray]:
    return [reference(torch.tensor([row])).logits[0].numpy() for row in token_rows(job.evaluation)]


def against_transformers(job: Job, expected: list[np.ndarray]) -> tuple[float, str]:
    model, metrics = Model(job.output), LogitMetrics()
    for row, logits in zip(token_rows(job.evaluation), expected, strict=True):
        metrics.add(logits, run_row(model, row), row)
    perplexity = f"perplexity {metrics.perplexity:.2f} ({metrics.reference_perplexity:.2f})"
    return metrics.kl, f"top-1 {metrics.top1:.1%}, {perplexity}"


def lm(interface: str, bench: Bench) -> Iterator[Result]:
    reference = load_lm()
    expected = reference_logits(lm_job(bench, interface), reference)
    losses, shares, sizes = [], [], []
    for rows in LM_CALIBRATION_ROWS:
        job = lm_job(bench, interface, rows)
        run, results = job.quantize()
        if rows == min(LM_CALIBRATION_ROWS):  # The search weighs most against the fewest rows.
            times = list(timings(job, run, reference, 128))
        losses.append(against_transformers(job, expected)[0])
        shares.append(results["int8_share"])
        sizes.append(results["size"]["package_bytes"] / results["size"]["source_package_bytes"])
    yield Result("KL", np.max(losses), at_most=0.02, detail=str(losses))
    yield Result("int8 share", min(shares), "%", at_least=0.9, detail=str(shares))
    yield Result("Size, over float16", max(sizes), "×", at_most=0.52)
    yield from times


def lm_recipes(bench: Bench) -> Iterator[Result]:
    job = lm_job(bench, "logits")
    expected = reference_logits(job, load_lm())
    for recipe in OTHER_RECIPES:
        results = job.unverified(recipe)
        kl, detail = against_transformers(job, expected)
        yield Result(f"KL of `{recipe}`", kl, detail=f"{detail}, {shape(results)}")


def with_defaults(name: str, job: Job) -> Iterator[Result]:
    rejected = job.output.with_suffix(".rejected.mlpackage.manifest.json")
    try:
        _, results = job.quantize()
    except RuntimeError:  # A missed limit is a figure to report, not the end of the benchmark.
        if not rejected.exists():
            raise
        results = json.loads(rejected.read_text())["results"]
    fidelity = results["fidelity"]
    if "kl" in fidelity:
        detail = f"top-1 {fidelity['top1']:.1%}"
        yield Result(f"{name}: KL", fidelity["kl"], at_most=0.02, detail=detail)
    else:
        yield Result(f"{name}: cosine", fidelity["cosine"], at_least=0.997)
    yield Result("int8 share", results["int8_share"], "%", detail=shape(results))


def sentences(bench: Bench, split: str, count: int) -> list[str]:
    text = bench.file(f"wikitext2-raw-{split}.txt").read_text("utf-8")
    found = [part.strip() + " ." for line in text.splitlines() for part in line.split(" . ")]
    found = [sentence for sentence in found if len(sentence) > 40 and "=" not in sentence]
    return found[:: len(found) // count][:count]


def text_model(name: str, model: str, bench: Bench) -> Iterator[Result]:
    train, test = sentences(bench, "valid", 64), sentences(bench, "test", 64)
    yield from with_defaults(name, encoder_job(bench, model, train, test))


def crops(bench: Bench, part: str, count: int) -> Path:
    from PIL import Image

    package = find_spec("skimage")
    if package is None or package.origin is None:
        raise Skipped("scikit-image, which has the photographs, is not installed")
    folder, names, random = bench.work / part, PHOTOS[part].split(), np.random.default_rng(0)
    folder.mkdir(exist_ok=True)
    for index in range(count):
        path = Path(package.origin).parent / "data" / names[index % len(names)]
        photo = Image.open(path).convert("RGB")
        side = int(min(photo.size) * random.uniform(0.5, 1))
        left, top = (int(random.integers(size - side + 1)) for size in photo.size)
        crop = photo.resize((224, 224), box=(left, top, left + side, top + side))
        crop.save(folder / f"{index:03}.png")
    return folder


class Normalized(torch.nn.Module):
    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model = model
        self.mean = torch.nn.Buffer(torch.tensor([0.485, 0.456, 0.406]).view(3, 1, 1))
        self.deviation = torch.nn.Buffer(torch.tensor([0.229, 0.224, 0.225]).view(3, 1, 1))

    def forward(self, image: torch.Tensor) -> torch.Tensor:
        return self.model((image - self.mean) / self.deviation).logits.softmax(-1)


def resnet(bench: Bench) -> Iterator[Result]:
    """A classifier with an image input, converted by stock coremltools."""
    source = bench.work / "resnet-50.mlpackage"
    ct = import_coremltools(torch_frontend=True)
    model = transformers.AutoModelForImageClassification.from_pretrained(RESNET)
    example = torch.rand(1, 3, 224, 224)
    program = torch.export.export(Normalized(model).eval(), (example,)).run_decompositions({})
    ct.convert(
        program,
        inputs=[ct.ImageType("image", example.shape, scale=1 / 255)],
        classifier_config=ct.ClassifierConfig(list(range(1000))),
        minimum_deployment_target=ct.target.iOS17,
        skip_model_load=True,
    ).save(str(source))
    job = Job(source, crops(bench, "calibration", 42), crops(bench, "evaluation", 24))
    yield from with_defaults("ResNet-50", job)


def memory(bench: Bench) -> Iterator[Result]:
    """On a small seeded BERT, where what is kept of each row would soon outweigh the model."""
    torch.manual_seed(0)
    sizes = {"hidden_size": 96, "intermediate_size": 384, "num_hidden_layers": 1}
    folder, source = bench.work / "small-bert", bench.work / "small-bert.mlpackage"
    transformers.BertModel(transformers.BertConfig(vocab_size=512, **sizes)).save_pretrained(folder)
    measure(["coreml-w8a8", "convert", folder, "--seq-len", 64, "-o", source, "--force"])
    rows, peaks = np.random.default_rng(0).integers(1, 512, (4096 + 16, 64)).tolist(), []
    evaluation = write_rows(bench.work / "small-test.jsonl", rows[-16:])
    for count in (512, 4096):
        calibration = write_rows(bench.work / "small-train.jsonl", rows[:count])
        peaks.append(Job(source, calibration, evaluation).quantize()[0].mib)
    yield ratio("Peak with 4,096 rows, over 512", peaks[1], peaks[0], "MiB", 1.1)


CASES = {
    "lm-logits": Case(partial(lm, "logits")),
    "lm-stateful": Case(partial(lm, "stateful")),
    "lm-recipes": Case(lm_recipes),
    "encoder": Case(encoder, headline=True),
    "encoder-recipes": Case(encoder_recipes),
    "classifier": Case(partial(text_model, "DistilBERT SST-2", CLASSIFIER)),
    "token-classifier": Case(partial(text_model, "BERT NER", TAGGER)),
    "modernbert": Case(partial(text_model, "ModernBERT-base", REAL["ModernBERT"])),
    "resnet": Case(resnet),
    "families": Case(families),
    "small-embedder": Case(small_embedder),
    "small-reranker": Case(small_reranker),
    "small-tagger": Case(small_tagger),
    "small-tagger-gpu": Case(partial(small_tagger, target="gpu")),
    "memory": Case(memory),
}
