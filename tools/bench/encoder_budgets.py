"""Encoders below 8 bits: palettes under a budget, and the bundles made from them."""

from collections.abc import Iterator, Sequence
from pathlib import Path

import torch
import transformers
from encoder_tasks import RERANKER, TAGGER, entity_f1, reranker_ndcg
from harness import ENCODER, Bench, measure, write_rows
from results import Result

from coreml_run import cosine, inspect_package, load, run_row
from manifest_common.disk.hashing import folder_bytes

_ENGINE = "neural-engine"


def broken_rules(package: Path) -> Result:
    """The output's cast is the one that is allowed."""
    ops = {each.op for each in inspect_package(package, target="neural-engine").violations or ()}
    return Result("Ops breaking rules", len(ops), at_most=1, detail=", ".join(sorted(ops)[:3]))


def small_embedder(bench: Bench) -> Iterator[Result]:
    """The Encoder protocol, but against the original in float32."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(ENCODER)
    train, test = (
        tokenizer(bench.banking_queries(split), truncation=True, max_length=64)["input_ids"]
        for split in ("train", "test")
    )
    calib = write_rows(bench.work / "small-embedder.jsonl", train)
    bundle = bench.work / "small-embedder"
    yield from _build(ENCODER, 15, bundle, ["--calib", calib])
    original, ours = transformers.AutoModel.from_pretrained(ENCODER), load(bundle)
    with torch.no_grad():
        expected = [original(torch.tensor([ids]))[0][0].mean(0).numpy() for ids in test]
    values = cosine(expected, [run_row(ours, ids) for ids in test])
    yield Result("Cosine", float(values.mean()), at_least=0.99, detail=f"least {values.min():.4f}")


def small_tagger(bench: Bench, target: str = _ENGINE) -> Iterator[Result]:
    """Calibrated on 768 evenly spaced sentences of WikiText `valid`."""
    lines = bench.file("wikitext2-raw-valid.txt").read_text("utf-8").splitlines()
    texts = [f"{part} ." for line in lines for part in line.split(" . ") if len(part) > 20]
    encode = transformers.AutoTokenizer.from_pretrained(TAGGER)
    rows = encode(texts[:: len(texts) // 768][:768], truncation=True, max_length=64)["input_ids"]
    calib = write_rows(bench.work / "small-tagger.jsonl", rows)
    yield from _build(TAGGER, 65, bundle := bench.work / "small-tagger", ["--calib", calib], target)
    yield from entity_f1(bench, bundle)


def small_reranker(bench: Bench) -> Iterator[Result]:
    yield from _build(RERANKER, 15, bundle := bench.work / "small-reranker")
    yield from reranker_ndcg(bench, bundle)


def _build(
    model: str, megabytes: int, bundle: Path, calib: Sequence[object] = (), target: str = _ENGINE
) -> Iterator[Result]:
    """Without `calib`, on the built-in text."""
    checkpoint = bundle.with_name(f"{bundle.name}-palettes")
    aim = ("--target", target)
    quantize = ["torchao-ckpt", "quantize", model, "--type", "palette", *aim, *calib]
    convert = ["coreml-w8a8", "convert", checkpoint, "--seq-len", 64, *aim]
    runs = [
        measure([*quantize, "--max-bytes", f"{megabytes}MB", "-o", checkpoint]),
        measure([*convert, "-o", bundle]),
    ]
    detail = ", then ".join(f"{run.seconds:.0f} s" for run in runs)
    name = f"`{model.partition('/')[2]}`"
    yield Result(name, folder_bytes(bundle) / 1e6, "MB", at_most=megabytes, detail=detail)
    if target == _ENGINE:
        yield broken_rules(bundle)
