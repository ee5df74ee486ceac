"""coreml-run against PyTorch: agreement on converted models, and speed."""

import copy
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
from harness import ENCODER, LM, Bench, Result, best_times, main, measure

from coreml_run import Model, Session, cosine, import_coremltools, run_row, token_layout

SAMPLES = 4


class Wrapped(torch.nn.Module):
    """A model reduced to tensors in and one tensor out, for `torch.export`."""

    def __init__(self, model: torch.nn.Module, call: Callable[..., torch.Tensor]) -> None:
        super().__init__()
        self.model, self.call = model, call

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.call(self.model, x)


def pretrained(kind: Any, name: str, **options: Any) -> Any:
    return kind.from_pretrained(name, dtype=torch.float32, **options).eval()


def built(bench: Bench, name: str, *command: object) -> Path:
    """A package made by one of the sibling tools."""
    if not (bench.work / name).exists():
        measure([*command, "-o", bench.work / name, "--no-verify"])
    return bench.work / name


def minilm(bench: Bench) -> tuple[Model, Any, list[list[int]]]:
    package = built(bench, "minilm.mlpackage", "coreml-w8a8", "convert", ENCODER, "--seq-len", 64)
    tokenizer = transformers.AutoTokenizer.from_pretrained(ENCODER)
    rows = tokenizer(bench.banking_queries("test"), truncation=True, max_length=64)["input_ids"]
    return Model(package), pretrained(transformers.AutoModel, ENCODER), rows


def agreement(name: str, cosines: list[float]) -> Result:
    detail = f"{min(cosines):.7f}, the worst of {len(cosines)} samples"
    return Result(f"{name} cosine", min(cosines), at_least=0.999, detail=detail)


def converted(bench: Bench, name: str, module: Wrapped, inputs: torch.Tensor) -> Iterator[Result]:
    """Agreement of the float16 package that coremltools' own converter makes."""
    path = bench.work / f"{name}.mlpackage"
    if not path.exists():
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


def ratio(
    name: str,
    ours: Callable[[], object],
    theirs: Callable[[], object],
    per: int,
    baseline: str = "transformers",
    limit: float = 1.5,
) -> Result:
    with torch.inference_mode():
        times = best_times(ours, theirs, repeats=6)
    detail = " / ".join(f"{1000 * seconds / per:.1f} ms" for seconds in times)
    threads = f", {torch.get_num_threads()} threads"
    return Result(f"{name} / {baseline}", times[0] / times[1], limit, detail=detail + threads)


def speed_encoder(bench: Bench) -> Iterator[Result]:
    model, reference, rows = minilm(bench)
    layout = token_layout(model.package)
    calls = [layout.calls(ids)[0].inputs for ids in rows[:32]]
    tensors = [{name: torch.from_numpy(x).long() for name, x in call.items()} for call in calls]
    yield ratio(
        "MiniLM forward",
        lambda: [model.predict(call) for call in calls],
        lambda: [reference(**call) for call in tensors],
        len(calls),
    )


def speed_lm(bench: Bench) -> Iterator[Result]:
    reference = pretrained(transformers.AutoModelForCausalLM, LM)
    ids = bench.lm_windows("test", 1, 128 + 16)[0]
    prompt, following = ids[:128], ids[128:]
    models = {
        n: Model(built(bench, f"smollm2-{n}", "coreml-export-llm", "export", LM, "--context", n))
        for n in (256, 2048)
    }
    yield ratio(
        "SmolLM2 prefill of 128",
        lambda: Session(models[2048]).feed(prompt),
        lambda: reference(torch.tensor([prompt]), use_cache=True),
        1,
    )

    def decoder(model: Model) -> Callable[[], None]:
        """Each run decodes the same positions, and so overwrites the same rows of the cache."""
        layout, state = token_layout(model.package), model.make_state()
        model.predict(layout.call(prompt).inputs, state)

        def decode() -> None:
            for position, token in enumerate(following, len(prompt)):
                model.predict(layout.call([token], position).inputs, state)

        return decode

    with torch.inference_mode():
        prefilled = reference(torch.tensor([prompt]), use_cache=True).cache

    def decode_reference() -> None:
        cache = copy.deepcopy(prefilled)
        for token in following:
            reference(torch.tensor([[token]]), cache=cache, use_cache=True)

    short, long = decoder(models[256]), decoder(models[2048])
    yield ratio("SmolLM2 decoding", long, decode_reference, len(following))
    # Copying the cache for each layer would make the time grow with its size.
    yield ratio("decoding, cache of 2,048", long, short, len(following), "cache of 256", 1.2)


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    main(
        {
            "minilm": agree_minilm,
            "resnet": agree_resnet,
            "vit": agree_vit,
            "whisper": agree_whisper,
            "speed-encoder": speed_encoder,
            "speed-lm": speed_lm,
        }
    )
