"""Tool calls: how many of Granite's right calls a quantized checkpoint keeps, by `generate`."""

import json
import math
import re
import tomllib
from collections.abc import Iterator, Sequence
from functools import cache
from pathlib import Path
from typing import Any

import torch
from harness import Bench, Case, measure
from models import load_lm
from results import Result
from small_models import INT4, budget, quantize
from transformers import PreTrainedTokenizerFast

import torchao_ckpt

GRANITE = "ibm-granite/granite-4.0-350m"
_CALL = re.compile(r"<tool_call>(.*?)</tool_call>", re.DOTALL)
_NEW_TOKENS = 80


def read_prompts() -> tuple[list[Any], list[str], list[Any]]:
    """The tools, the prompts and the right call for each."""
    written = tomllib.loads(Path(__file__).with_name("tool_prompts.toml").read_text("utf-8"))
    functions = {function["name"]: function for function in map(json.loads, written["tools"])}
    prompts, calls = [], []
    for prompt, name, *values in written["prompts"]:
        arguments = dict(zip(functions[name]["parameters"]["properties"], values, strict=True))
        prompts.append(prompt)
        calls.append({"name": name, "arguments": arguments})
    tools = [{"type": "function", "function": function} for function in functions.values()]
    return tools, prompts, calls


def greedy_answers(model: Any, tools: list[Any], prompts: Sequence[str]) -> list[str]:
    """The tools are run once. Each prompt follows them, after padding that the mask hides."""
    tokenizer = PreTrainedTokenizerFast.from_pretrained(GRANITE)
    chats = [[{"role": "user", "content": prompt}] for prompt in prompts]
    rows = tokenizer.apply_chat_template(chats, tools, add_generation_prompt=True)["input_ids"]
    shared = next(at for at, ids in enumerate(zip(*rows, strict=False)) if len(set(ids)) > 1)
    longest, pad = max(map(len, rows)), tokenizer.pad_token_id
    ids = torch.tensor([row[:shared] + [pad] * (longest - len(row)) + row[shared:] for row in rows])
    with torch.no_grad():
        past = model(ids[:1, :shared], use_cache=True, logits_to_keep=1).past_key_values
    past.batch_repeat_interleave(len(rows))
    written = model.generate(
        ids,
        attention_mask=(ids != pad).long(),
        past_key_values=past,
        do_sample=False,
        max_new_tokens=_NEW_TOKENS,
    )
    return list(tokenizer.batch_decode(written[:, longest:]))


def parse_calls(answer: str) -> list[Any] | None:
    try:
        return [json.loads(text) for text in _CALL.findall(answer)]
    except ValueError:
        return None


def right_prompts(model: Any) -> set[int]:
    """The numbers of those that get exactly the right call, and no other."""
    tools, prompts, calls = read_prompts()
    answers = greedy_answers(model, tools, prompts)
    return {at for at, answer in enumerate(answers) if parse_calls(answer) == [calls[at]]}


@cache
def _right_in_original() -> set[int]:
    right = right_prompts(load_lm(GRANITE))
    if len(right) < 30:  # or a broken harness would pass, with nothing to keep
        raise RuntimeError(f"the original model gets only {len(right)} calls right")
    return right


def calls_kept(bench: Bench, name: str, *flags: object) -> Iterator[Result]:
    run, manifest = quantize(GRANITE, bench.work / "small", *flags)
    right = right_prompts(torchao_ckpt.load(bench.work / "small", dtype=torch.float32))
    original = _right_in_original()
    yield Result(
        name,
        len(right & original),
        at_least=math.ceil(0.9 * len(original)),
        baseline=str(len(original)),
        detail=f"{manifest['output']['bytes'] / 1e6:.1f} MB in {run.seconds:.0f} s",
    )


def calls_blockwise(bench: Bench) -> Iterator[Result]:
    name = "Right calls kept by Granite 4.0 350M in 250 MB"
    return calls_kept(bench, name, *budget("blockwise", 250))


def calls_palette(bench: Bench) -> Iterator[Result]:
    return calls_kept(bench, "As palettes", *budget("palette", 250))


def calls_int4(bench: Bench) -> Iterator[Result]:
    rows, chats = bench.work / "chats.jsonl", bench.file("oasst-en-chat.jsonl")
    few = ("--samples", 16, "--seq-len", 512, "-o", rows)
    measure(["calib-data", "build", chats, "--tokenizer", GRANITE, *few])
    return calls_kept(bench, "As int4 given 16 plain chats", *INT4, "--calib", rows)


CASES = {
    "calls-blockwise": Case(calls_blockwise, headline=True),
    "calls-palette": Case(calls_palette),
    "calls-int4": Case(calls_int4),
}
