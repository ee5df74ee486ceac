"""coreml-run against PyTorch: agreement on converted models, and speed."""

import csv
import json
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import release_times
import torch
import transformers
from harness import CLASSIFIER, ENCODER, LM, Bench, Case, best_times
from models import load_lm
from results import Result, ratio
from small_models import export, fitted, float16_bundle

from coreml_export_llm import Chat, Sampling
from coreml_run import Model, Session, cosine, import_coremltools, predict, run_row, token_layout

SAMPLES = 4
NEW_TOKENS = 64


class Wrapped(torch.nn.Module):
    """A model reduced to tensors in and one tensor out, for `torch.export`."""

    def __init__(self, model: torch.nn.Module, call: Callable[..., torch.Tensor]) -> None:
        super().__init__()
        self.model, self.call = model, call

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.call(self.model, x)


def pretrained(kind: Any, name: str, **options: Any) -> Any:
    return kind.from_pretrained(name, dtype=torch.float32, **options).eval()


def encoder_bundle(bench: Bench, name: str, model: str) -> Path:
    return bench.made(name, "coreml-w8a8", "convert", model, "--seq-len", 64, "--no-verify")


def minilm(bench: Bench) -> tuple[Model, Any, list[list[int]]]:
    package = encoder_bundle(bench, "minilm-64", ENCODER)
    tokenizer = transformers.AutoTokenizer.from_pretrained(ENCODER)
    rows = tokenizer(bench.banking_queries("test"), truncation=True, max_length=64)["input_ids"]
    return Model(package), pretrained(transformers.AutoModel, ENCODER), rows


def agreement(name: str, cosines: list[float]) -> Result:
    return Result(f"{name}: least cosine", np.min(cosines), at_least=0.999)


def converted(bench: Bench, name: str, module: Wrapped, inputs: torch.Tensor) -> Iterator[Result]:
    """Agreement of the float16 package that coremltools' own converter makes."""
    path = bench.work / f"{name}.mlpackage"
    ct = import_coremltools(torch_frontend=True)
    program = torch.export.export(module.eval(), (inputs[:1],)).run_decompositions({})
    ct.convert(program, minimum_deployment_target=ct.target.iOS17).save(str(path))
    model = Model(path)
    cosines = []
    for sample in inputs.split(1):
        (ours,) = model.predict({"x": sample}).values()
        with torch.inference_mode():
            cosines.append(float(cosine(module(sample).numpy(), ours).mean()))
    yield agreement(name, cosines)


def pictures() -> torch.Tensor:
    """Seeded noise at several scales, which has the falling spectrum of a photograph."""
    generator = torch.Generator().manual_seed(0)
    layers = (torch.randn(SAMPLES, 3, n, n, generator=generator) for n in (4, 14, 56, 224))
    resized = [torch.nn.functional.interpolate(x, 224, mode="bicubic") for x in layers]
    return torch.stack([x / 2**index for index, x in enumerate(resized)]).sum(0)


def agree_minilm(bench: Bench) -> Iterator[Result]:
    model, reference, rows = minilm(bench)
    cosines = []
    for ids in rows:
        with torch.inference_mode():
            expected = reference(torch.tensor([ids])).last_hidden_state[0].mean(0)
        cosines.append(float(cosine(expected.numpy(), run_row(model, ids))))
    yield agreement("MiniLM", cosines)


def agree_resnet(bench: Bench) -> Iterator[Result]:
    model = pretrained(transformers.AutoModelForImageClassification, "microsoft/resnet-50")
    return converted(bench, "ResNet-50", Wrapped(model, lambda m, x: m(x).logits), pictures())


def agree_vit(bench: Bench) -> Iterator[Result]:
    kind, name = transformers.AutoModelForImageClassification, "google/vit-base-patch16-224"
    model = pretrained(kind, name, attn_implementation="eager")

    def logits(model: Any, x: torch.Tensor) -> Any:
        # The mask that transformers builds by itself uses an op that coremltools cannot convert.
        return model(x, attention_mask=torch.zeros(1, 1, 197, 197)).logits

    return converted(bench, "ViT", Wrapped(model, logits), pictures())


def agree_whisper(bench: Bench) -> Iterator[Result]:
    name = "openai/whisper-tiny"
    encoder = pretrained(transformers.WhisperModel, name, attn_implementation="eager").encoder
    seconds = np.arange(30 * 16_000) / 16_000
    noise = np.random.default_rng(0).normal(0, 0.01, len(seconds))
    sweeps = [
        noise + 0.3 * np.sin(2 * np.pi * (pitch * seconds + 30 * np.sin(seconds)))
        for pitch in np.geomspace(150, 1200, SAMPLES)
    ]
    extract = transformers.WhisperFeatureExtractor.from_pretrained(name)
    features = extract(sweeps, sampling_rate=16_000, return_tensors="pt").input_features
    module = Wrapped(encoder, lambda m, x: m(x).last_hidden_state)
    return converted(bench, "Whisper-tiny encoder", module, features)


def raced(
    name: str, ours: Callable[[], object], theirs: Callable[[], object], per: int, limit: float
) -> Result:
    """Each call does `per` pieces of the work."""
    with torch.inference_mode():
        times = best_times(ours, theirs, repeats=6)
    return ratio(name, *(1000 * seconds / per for seconds in times), "ms", limit)


def speed_encoder(bench: Bench) -> Iterator[Result]:
    model, reference, rows = minilm(bench)
    layout = token_layout(model.package)
    calls = [layout.calls(ids)[0].inputs for ids in rows[:32]]
    tensors = [{name: torch.from_numpy(x).long() for name, x in call.items()} for call in calls]
    yield raced(
        "Time of a MiniLM call",
        lambda: [model.predict(call) for call in calls],
        lambda: [reference(**call) for call in tensors],
        len(calls),
        limit=1.5,
    )


def speed_predict(bench: Bench) -> Iterator[Result]:
    """From a file of texts to labels. Both sides load their model and tokenize."""
    bundle = encoder_bundle(bench, "distilbert-64", CLASSIFIER)
    with bench.file("banking77-test.csv").open(encoding="utf-8", newline="") as file:
        texts = [row["text"] for row in csv.DictReader(file)][::3][:1000]
    path = bench.work / "texts.jsonl"
    path.write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))
    ours, theirs = [], []

    @torch.inference_mode()
    def in_batches() -> None:
        model = pretrained(transformers.AutoModelForSequenceClassification, CLASSIFIER)
        tokenizer = transformers.AutoTokenizer.from_pretrained(CLASSIFIER)
        padded = {"padding": "max_length", "truncation": True, "max_length": 64}
        for start in range(0, len(texts), 32):
            batch = tokenizer(texts[start : start + 32], return_tensors="pt", **padded)
            theirs.extend(model.config.id2label[int(i)] for i in model(**batch).logits.argmax(1))

    def one_by_one() -> None:
        ours.extend(answer.outputs["label"] for answer in predict(bundle, path))

    times = best_times(one_by_one, in_batches, repeats=1)
    yield ratio("Time of 1,000 texts with DistilBERT", *times, "s", 0.7)
    same = np.mean([a == b for a, b in zip(ours, theirs, strict=True)])
    yield Result("Same labels", float(same), "%", at_least=0.995)


class Clock:
    """Notes when each new token arrives. As transformers' streamer, it first gets the prompt."""

    def __init__(self) -> None:
        self.times: list[float] = []

    def put(self, _: object) -> None:
        self.times.append(time.perf_counter())

    def end(self) -> None:
        pass


def speed_generate(bench: Bench) -> Iterator[Result]:
    """A token of a greedy answer, from the first to the last. `generate` is a chat of one turn."""
    question = "Tell me a long story about a lighthouse keeper."
    reference = load_lm()
    prompt = transformers.PreTrainedTokenizerFast.from_pretrained(LM).apply_chat_template(
        [{"role": "user", "content": question}], add_generation_prompt=True, return_tensors="pt"
    )

    def theirs() -> float:
        clock = Clock()
        reference.generate(**prompt, max_new_tokens=NEW_TOKENS, do_sample=False, streamer=clock)
        return float(np.diff(clock.times[1:]).mean())

    def ours(chat: Chat) -> float:
        chat.reset()
        times = [time.perf_counter() for _ in chat.reply(question)]
        return (times[-1] - times[0]) / (chat.last.new_tokens - 1)

    export(fitted(bench, "blockwise", 95), small := bench.work / "small")
    bundles = {"Time of a `chat` token": float16_bundle(bench)}
    for name, bundle in (bundles | {"As `blockwise`": small}).items():
        chat = Chat(bundle, Sampling(NEW_TOKENS, 0))
        best = np.min([(ours(chat), theirs()) for _ in range(3)], axis=0)
        yield ratio(name, *(1000 * best), "ms", 0.6)


def speed_lm(bench: Bench) -> Iterator[Result]:
    reference = load_lm()
    ids = bench.lm_windows("test", 1, 128 + 16)[0]
    prompt, following = ids[:128], ids[128:]
    models = {}
    for context in (256, 2048):
        export(LM, bundle := bench.work / f"context-{context}", "--context", context)
        models[context] = Model(bundle)
    yield raced(
        "Time of a 128-token prefill",
        lambda: Session(models[2048]).feed(prompt),
        lambda: reference(torch.tensor([prompt]), use_cache=True),
        1,
        limit=0.7,
    )

    def decoder(model: Model) -> Callable[[], None]:
        """Each run decodes the same positions, and so overwrites the same rows of the cache."""
        layout, state = token_layout(model.package), model.make_state()
        model.predict(layout.call(prompt).inputs, state)

        def decode() -> None:
            for position, token in enumerate(following, len(prompt)):
                model.predict(layout.call([token], position).inputs, state)

        return decode

    short, long = decoder(models[256]), decoder(models[2048])
    # Copying the cache for each layer would make the time grow with its size.
    yield raced("Decoding with a cache of 2,048, over 256", long, short, len(following), 1.2)


CASES = {
    "speed-predict": Case(speed_predict, headline=True, alone=True),
    "speed-generate": Case(speed_generate, headline=True, alone=True),
    "speed-lm": Case(speed_lm, headline=True, alone=True),
    "speed-encoder": Case(speed_encoder, alone=True),
    "encoder-guide": Case(release_times.encoder_guide, alone=True),
    "demo": Case(release_times.demo, alone=True),
    "minilm": Case(agree_minilm),
    "resnet": Case(agree_resnet),
    "vit": Case(agree_vit),
    "whisper": Case(agree_whisper),
}
