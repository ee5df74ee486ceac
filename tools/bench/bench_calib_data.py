"""calib-data: agreement with tokenizer.json, packing speed, and memory while sampling."""

import csv
import json
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from harness import ENCODER, LM, Bench, Case, measure
from results import Result, figure, ratio
from tokenizers import Tokenizer

from manifest_common.model.source import locate_model

BUILD = ("calib-data", "build")
REPEATS = 2
SEQ_LEN = 2048

# It prints the seconds that its tokenizing took, and its number of tokens.
BARE = """
import re, sys, time
from tokenizers import Tokenizer
folder, path = sys.argv[1:]
# Each line keeps its break and the blank lines after it, as under --pack.
lines = re.findall(r"(?m)^.*\\S.*\\n(?:[^\\S\\n]*\\n)*", open(path, encoding="utf-8").read())
tokenizer = Tokenizer.from_file(folder + "/tokenizer.json")
start = time.perf_counter()
encodings = tokenizer.encode_batch_fast(lines, add_special_tokens=False)
print(time.perf_counter() - start, sum(map(len, encodings)))
"""


def lines_of(path: Path) -> list[str]:
    return [line for line in path.read_text("utf-8").split("\n") if line.strip()]


def sharegpt_messages(row: dict[str, Any]) -> list[dict[str, str]]:
    """SmolLM2's template has no form for a tool call, so the call is the turn's text."""
    roles = {"human": "user", "gpt": "assistant", "function_call": "assistant"}
    return [
        {
            "role": roles.get(turn["from"], "tool"),
            "content": json.dumps(json.loads(turn["value"]), ensure_ascii=False)
            if turn["from"] == "function_call"
            else turn["value"],
        }
        for turn in row["conversations"]
    ]


def expected_texts(bench: Bench, model: str) -> Iterator[tuple[Path, list[str], list[str]]]:
    """Each file with its flags and its rows' text, worked out without calib-data."""
    for split in ("valid", "test"):
        path = bench.file(f"wikitext2-raw-{split}.txt")
        yield path, [], lines_of(path)
    for split in ("train", "test"):
        path = bench.file(f"banking77-{split}.csv")
        with path.open(encoding="utf-8") as file:
            yield path, [], [row["text"] for row in csv.DictReader(file)]
    path = bench.file("self-instruct-user-oriented.jsonl")
    rows = map(json.loads, lines_of(path))
    texts = [f"{row['instruction']} {row['instances'][0]['input']}" for row in rows]
    yield path, ["--template", "{instruction} {instances[0].input}"], texts
    if model == LM:
        from transformers import PreTrainedTokenizerFast

        render = PreTrainedTokenizerFast.from_pretrained(model).apply_chat_template
        path = bench.file("oasst-en-chat.jsonl")
        chats = [json.loads(line)["messages"] for line in lines_of(path)]
        yield path, [], render(chats, tokenize=False)
        path = bench.file("glaive-toolcall-sharegpt.json")
        chats = [sharegpt_messages(row) for row in json.loads(path.read_bytes())]
        yield path, [], render(chats, tokenize=False)


def ids(bench: Bench) -> Iterator[Result]:
    total = wrong = 0
    for model, limit in ((LM, 8192), (ENCODER, 512)):
        folder = locate_model(model).folder
        reference = Tokenizer.from_file(str(folder / "tokenizer.json"))
        reference.no_padding()
        reference.enable_truncation(limit)
        for path, flags, texts in expected_texts(bench, model):
            everything = ["--samples", "all", "--keep-duplicates", "--seq-len", limit]
            run = measure([*BUILD, path, "--tokenizer", folder, *everything, *flags])
            ours = [json.loads(line)["input_ids"] for line in run.stdout.splitlines()]
            theirs = [encoding.ids for encoding in reference.encode_batch(texts)]
            wrong += sum(a != b for a, b in zip(ours, theirs, strict=False))
            wrong += abs(len(ours) - len(theirs))
            total += len(theirs)
    name = "Rows unlike `tokenizer.json`'s, SmolLM2 and MiniLM"
    yield Result(name, wrong, at_most=0, baseline=figure(total))


def speed(bench: Bench) -> Iterator[Result]:
    """Our whole process, start-up and writing included, against the bare batch call."""
    folder, corpus = locate_model(LM).folder, bench.work / "wikitext-13mb.txt"
    splits = (bench.file(f"wikitext2-raw-{split}.txt") for split in ("valid", "test"))
    text = b"".join(path.read_bytes() for path in splits) * 6
    corpus.write_bytes(text[: text.index(b"\n", 13 * 10**6) + 1])
    flags = ["--samples", "all", "--pack", "--seq-len", SEQ_LEN, "--force"]
    ours = [*BUILD, corpus, "--tokenizer", folder, *flags, "-o", bench.work / "packed.jsonl"]

    our_times, bare_times = [], []
    for _ in range(REPEATS):
        run = measure(ours)
        results = json.loads(run.stdout)["results"]
        tokens = results["tokens"]["real"] + results["tokens_left_out"].get("tail", 0)
        seconds, count = measure([sys.executable, "-c", BARE, folder, corpus]).stdout.split()
        if int(count) != tokens:
            raise RuntimeError(f"the tokenizer made {count} tokens, and calib-data {tokens}")
        our_times.append(run.seconds)
        bare_times.append(float(seconds))
    name = "Time to pack 13 MB, over `encode_batch_fast` alone"
    yield ratio(name, min(our_times), min(bare_times), "s", 1.33)


def memory(bench: Bench) -> Iterator[Result]:
    folder, corpus = locate_model(LM).folder, bench.work / "large.jsonl"
    texts = [json.dumps(line)[1:] for line in lines_of(bench.file("wikitext2-raw-test.txt"))]
    peaks, number = [], 0
    with corpus.open("w") as file:
        for size in (10**8, 10**9):
            while file.tell() < size:
                # Numbered, so that no record is a duplicate.
                file.writelines(f'{{"text": "{n}{t}}}\n' for n, t in enumerate(texts, number))
                number += len(texts)
            file.flush()
            output = ["-o", bench.work / "sample.jsonl", "--force"]
            run = measure([*BUILD, corpus, "--tokenizer", folder, "--samples", 256, *output])
            peaks.append(run.mib)
    yield Result("Peak, sampling 256 rows from up to 1 GB", max(peaks), "MiB", at_most=200)
    yield ratio("From 1 GB, over 100 MB", peaks[1], peaks[0], "MiB", 1.1)


CASES = {
    "ids": Case(ids),
    "speed": Case(speed, headline=True, alone=True),
    "memory": Case(memory),
}
