"""ckpt-prune: quality of a scored cut and of a cut vocabulary; speed and memory."""

import csv
import json
import math
import os
import random
import shutil
import sys
from collections.abc import Iterator
from functools import partial
from pathlib import Path

from harness import LM, MIB, Bench, Case, Run, measure, write_rows
from models import load_lm
from results import Result, figure, ratio

from ckpt_run.model.shards import plan_shards, write_index
from manifest_common.manifest import read_manifest
from manifest_common.model.headers import TensorSpec, encode_header
from manifest_common.model.source import locate_model

MULTILINGUAL = "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2"
PERPLEXITY_TARGETS = {3: 49, 6: 56}
CHATS, CHAT_TOKENS = 16, 256
GB = 10**9

# The baselines are given the output's tensors: argv is the source, the output, the layers kept.
# The first hashes the whole input too, as a manifest must.
COPY_AND_HASH = """
import glob, hashlib, json, os, sys
source, output, layers = sys.argv[1], sys.argv[2], int(sys.argv[3])
buffer = memoryview(bytearray(2**18))
for path in sorted(glob.glob(os.path.join(source, "*.safetensors"))):
    target = os.path.join(output, os.path.basename(path))
    with open(path, "rb", buffering=0) as file, open(target, "wb") as copy:
        length = int.from_bytes(file.read(8), "little")
        digest = hashlib.sha256()
        for name, entry in json.loads(file.read(length)).items():
            if name[0] == "_" or (".layers." in name and int(name.split(".")[2]) >= layers):
                continue
            start, end = entry["data_offsets"]
            file.seek(8 + length + start)
            while start < end:
                count = file.readinto(buffer[: end - start])
                digest.update(buffer[:count])
                copy.write(buffer[:count])
                start += count
        print(digest.hexdigest())
    with open(path, "rb", buffering=0) as file:
        print(hashlib.file_digest(file, "sha256").hexdigest())
"""
SAFE_OPEN = """
import glob, os, sys
from safetensors import safe_open
from safetensors.torch import save_file
source, output, layers = sys.argv[1], sys.argv[2], int(sys.argv[3])
for path in sorted(glob.glob(os.path.join(source, "*.safetensors"))):
    with safe_open(path, "pt") as file:
        kept = [n for n in file.keys() if ".layers." not in n or int(n.split(".")[2]) < layers]
        tensors = {name: file.get_tensor(name) for name in kept}
    save_file(tensors, os.path.join(output, os.path.basename(path)))
"""


def perplexity(model: object, rows: list[list[int]]) -> float:
    """Measured by transformers alone, from the files on disk."""
    import torch

    loaded = load_lm(model)
    total = 0.0
    with torch.no_grad():
        for row in rows:
            ids = torch.tensor([row])
            total += float(loaded(ids, labels=ids).loss) * (len(row) - 1)
    return math.exp(total / sum(len(row) - 1 for row in rows))


def chat_rows(bench: Bench) -> list[list[int]]:
    """The start of evenly spaced conversations, in the model's chat template."""
    from transformers import PreTrainedTokenizerFast

    tokenizer = PreTrainedTokenizerFast.from_pretrained(locate_model(LM).folder)
    lines = bench.file("oasst-en-chat.jsonl").read_bytes().splitlines()
    chats = [json.loads(line)["messages"] for line in lines[:: len(lines) // CHATS][:CHATS]]
    texts = [tokenizer.apply_chat_template(chat, tokenize=False) for chat in chats]
    return [tokenizer.encode(text, add_special_tokens=False)[:CHAT_TOKENS] for text in texts]


def unpruned(bench: Bench) -> Iterator[Result]:
    yield Result("Perplexity", perplexity(LM, bench.lm_windows("test", 16)))
    yield Result("On chats", perplexity(LM, chat_rows(bench)))


def quality(count: int, bench: Bench) -> Iterator[Result]:
    repaired, plain = bench.work / f"drop-{count}", bench.work / f"drop-{count}-unrepaired"
    prune = ["ckpt-prune", "prune", LM]
    scored = ["--drop", count, *bench.only_lm_rows(128), "--max-total-kl", "none"]
    measure([*prune, *scored, "-o", repaired])
    layers = ",".join(map(str, read_manifest(repaired).results["dropped_layers"]))
    measure([*prune, "--drop-layers", layers, "-o", plain])
    wiki, chats = bench.lm_windows("test", 16), chat_rows(bench)
    yield Result(
        f"Perplexity without {count} of 30 layers",
        perplexity(repaired, wiki),
        at_most=PERPLEXITY_TARGETS[count],
        baseline=figure(perplexity(plain, wiki)),
        detail=f"layers {layers}",
    )
    ours, theirs = perplexity(repaired, chats), perplexity(plain, chats)
    yield ratio("On chats", ours, theirs, "", 1)


def small_encoder(bench: Bench) -> Path:
    """The multilingual MiniLM with 10,000 tokens, in W8A8, from banking77 `train` alone."""
    names = ("train.jsonl", "cut", "cut.mlpackage", "cut-calib.jsonl", "cut-w8a8.mlpackage")
    rows, cut, half, calib, small = (bench.work / name for name in names)
    build = ["calib-data", "build", bench.file("banking77-train.csv"), "--tokenizer"]
    steps = {
        rows: [*build, MULTILINGUAL, "--samples", "all"],
        cut: ["ckpt-prune", "vocab", MULTILINGUAL, "--keep", rows, "--max-tokens", 10_000],
        half: ["coreml-w8a8", "convert", cut, "--seq-len", 64],
        calib: [*build, cut, "--samples", 256, "--seq-len", 64],
        small: ["coreml-w8a8", "quantize", half, "--calib", calib],
    }
    for output, command in steps.items():
        measure([*command, "-o", output])
    return small


def vocabulary(bench: Bench) -> Iterator[Result]:
    """On all of `test`, since half a point of every sixth row is under three rows."""
    import numpy as np
    import torch
    from transformers import AutoModel, AutoTokenizer

    from coreml_run import Model, run_row

    package = small_encoder(bench)
    with bench.file("banking77-test.csv").open(encoding="utf-8", newline="") as file:
        texts, labels = np.array([(r["text"], r["category"]) for r in csv.DictReader(file)]).T
    before, after = (
        AutoTokenizer.from_pretrained(model)(list(texts), truncation=True, max_length=64).input_ids
        for model in (MULTILINGUAL, bench.work / "cut")
    )
    original = AutoModel.from_pretrained(MULTILINGUAL)
    theirs = np.empty((len(texts), original.config.hidden_size), np.float32)
    with torch.no_grad():
        for length in set(map(len, before)):
            alike = [number for number, ids in enumerate(before) if len(ids) == length]
            theirs[alike] = original(torch.tensor([before[n] for n in alike]))[0].mean(1).numpy()
    ours = np.vstack(list(map(partial(run_row, Model(package)), after))).astype(np.float32)
    theirs, ours = (side / np.linalg.norm(side, axis=1, keepdims=True) for side in (theirs, ours))

    def accuracy(vectors: np.ndarray) -> float:
        """How often the nearest other query has the same intent, in percent."""
        nearest = (vectors @ vectors.T - 3 * np.eye(len(vectors))).argmax(1)
        return 100 * float((labels[nearest] == labels).mean())

    size = read_manifest(package).output.bytes / MIB
    yield Result("Multilingual MiniLM in 10,000 tokens and W8A8", size, "MiB", at_most=25)
    yield Result("Its cosine", float((theirs * ours).sum(1).mean()), at_least=0.994)
    was, now = accuracy(theirs), accuracy(ours)
    name = "Nearest-neighbour points lost"
    yield Result(name, was - now, at_most=0.5, baseline=figure(was))


def write_llama(folder: Path, hidden: int, mlp: int, layers: int, cached: bool) -> None:
    """A well-formed bfloat16 Llama of small random weights, in 5 GB shards."""
    vocabulary = 32_000
    per_layer = {f"self_attn.{name}_proj": (hidden, hidden) for name in "qkvo"}
    per_layer |= {"mlp.gate_proj": (mlp, hidden), "mlp.up_proj": (mlp, hidden)}
    per_layer |= {"mlp.down_proj": (hidden, mlp)}
    per_layer |= {"input_layernorm": (hidden,), "post_attention_layernorm": (hidden,)}
    shapes = {"model.embed_tokens": (vocabulary, hidden)}
    for i in range(layers):
        shapes |= {f"model.layers.{i}.{name}": shape for name, shape in per_layer.items()}
    shapes |= {"model.norm": (hidden,), "lm_head": (vocabulary, hidden)}
    specs = ([TensorSpec(f"{name}.weight", "BF16", shape)] for name, shape in shapes.items())
    shards = plan_shards(specs, 5 * GB)
    values = bytearray(random.Random(0).randbytes(16 * MIB))
    # A value's high byte holds its sign and most of its exponent.
    values[1::2] = values[1::2].translate(bytes([0x3C, 0xBC] * 128))
    noise = memoryview(values)
    folder.mkdir()
    for name, tensors in shards.items():
        with (folder / name).open("wb") as file:
            file.write(encode_header(tensors, {"format": "pt"}))
            left = sum(tensor.nbytes for tensor in tensors)
            while left:
                left -= file.write(noise[:left])
                if not cached and left // len(noise) % 8 == 0:
                    os.fsync(file.fileno())
                    forget(folder)
    write_index(folder, shards)
    config = {
        "architectures": ["LlamaForCausalLM"],
        "model_type": "llama",
        "vocab_size": vocabulary,
        "hidden_size": hidden,
        "intermediate_size": mlp,
        "num_attention_heads": hidden // 128,
        "num_hidden_layers": layers,
    }
    (folder / "config.json").write_text(json.dumps(config))


def forget(folder: Path) -> None:
    """Drop a folder's files from the page cache, where the system has a way to."""
    for path in folder.iterdir() if hasattr(os, "posix_fadvise") else ():
        with path.open("rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def race(source: Path, kept: int, scripts: list[str], repeats: int, cold: bool) -> list[Run]:
    """The best run of ckpt-prune and of each baseline script, taken in turns."""
    output = source.with_name("output")
    commands = [
        ["ckpt-prune", "prune", source, "--layers", kept, "-o", output],
        *([sys.executable, "-c", script, source, output, kept] for script in scripts),
    ]
    runs: list[list[Run]] = [[] for _ in commands]
    for _ in range(repeats):
        for command, done in zip(commands, runs, strict=True):
            output.mkdir()
            os.sync()
            if cold:
                forget(source)
            try:
                done.append(measure(command))
            finally:
                shutil.rmtree(output)
    return [min(done, key=lambda run: run.seconds) for done in runs]


def speed(hidden: int, mlp: int, layers: int, bench: Bench) -> Iterator[Result]:
    source = bench.work / "source"
    size = 2 * hidden * (layers * (4 * hidden + 3 * mlp) + 64_000)
    bench.require_disk(2 * size)
    # The large model is read from disk, and the small one from the page cache.
    large = size > 10 * GB
    repeats = 3 if large else 5
    write_llama(source, hidden, mlp, layers, cached=not large)
    ours, copy, library = race(source, layers * 3 // 4, [COPY_AND_HASH, SAFE_OPEN], repeats, large)
    yield ratio("Time keeping ¾, over copy and hash", ours.seconds, copy.seconds, "s", 1.2)
    yield ratio("Over `safe_open` and `save_file`", ours.seconds, library.seconds, "s")
    yield Result(
        "Peak, against those", ours.mib, "MiB", at_most=100, baseline=figure(library.mib, "MiB")
    )
    if not large:
        ours, copy = race(source, layers // 4, [COPY_AND_HASH], repeats, cold=False)
        yield ratio("Keeping ¼, over copy and hash", ours.seconds, copy.seconds, "s", 1.2)


def score_memory(bench: Bench) -> Iterator[Result]:
    def peak(layers: int, rows: int) -> float:
        model, draw = bench.work / f"llama-{layers}", random.Random(0)
        if not model.exists():
            write_llama(model, 768, 2048, layers, cached=True)
        ids = (draw.choices(range(32_000), k=128) for _ in range(rows))
        calib = write_rows(bench.work / "random.jsonl", ids)
        return measure(["ckpt-prune", "score", model, "--calib", calib, "--samples", 0]).mib

    base = peak(4, 32)
    yield ratio("Peak of `score` with 20 layers, over 4", peak(20, 32), base, "MiB", 1.2)
    yield ratio("With 320 rows, over 32", peak(4, 320), base, "MiB", 1.15)


CASES = {
    "vocabulary": Case(vocabulary, headline=True),
    "unpruned": Case(unpruned),
    "drop-3": Case(partial(quality, 3)),
    "drop-6": Case(partial(quality, 6)),
    "score-memory": Case(score_memory),
    "copy-2gb": Case(partial(speed, 1536, 4096, 32), alone=True),
    "copy-20gb": Case(partial(speed, 4096, 11008, 48), alone=True),
}
