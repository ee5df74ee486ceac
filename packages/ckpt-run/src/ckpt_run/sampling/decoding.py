"""Sample all rows together, a token at a time, so that each step reads the weights once."""

import random
from collections.abc import Iterator, Sequence
from itertools import chain
from pathlib import Path

import torch

from ckpt_run.resources import Needs
from ckpt_run.running import products
from ckpt_run.running.footprint import FLOAT, Footprint
from ckpt_run.running.loading import StreamedModel
from ckpt_run.sampling.attending import StackedQueries
from ckpt_run.sampling.leads import Lead
from ckpt_run.sampling.scripts import Script, make_script
from ckpt_run.sampling.spooled_cache import new_cache
from manifest_common import Checkpoint, ToolError
from manifest_common.terminal import console

_TOP = 200
_ROWS_AT_ONCE = 128


def sampling_needs(model: Footprint, count: int, length: int, device: object) -> Needs:
    rows = min(count, _ROWS_AT_ONCE)
    one_layer = rows * length * model.cached_token
    logits = 3 * FLOAT * rows * model.vocabulary
    # Each layer has one, and the first step's work takes as much as ten.
    running_states = (model.depth + 10) * rows * model.running_state
    # Attention copies a layer's keys and values, once for each head that reads them.
    attending = 2 * one_layer + 2 * model.states(rows * length)
    memory = model.loaded(keep=True) + logits + running_states + attending
    if str(device) != "cpu" or model.shares_keys:
        return Needs(memory_bytes=memory + model.depth * one_layer)
    return Needs(0, model.depth * one_layer, memory)


@torch.no_grad()
def write_rows(
    checkpoint: Checkpoint,
    leads: Sequence[Lead],
    length: int,
    words: list[int],
    stops: list[int],
    seed: int,
    device: object,
    scratch: Path | None,
) -> Iterator[list[int]]:
    """Each lead, filled up to `length` tokens."""
    # Any likely text will do, so the faster type is taken where there is one.
    rough = products.HAS_BFLOAT16 and str(device) == "cpu"
    streamed = StreamedModel(checkpoint, device, dtype=torch.bfloat16 if rough else torch.float32)
    chance, generator = random.Random(seed), torch.Generator().manual_seed(seed)
    scripts = [make_script(lead, words, stops, chance) for lead in leads if len(lead.ids) < length]
    parts = (scripts[at : at + _ROWS_AT_ONCE] for at in range(0, len(scripts), _ROWS_AT_ONCE))
    decoded = chain.from_iterable(
        _decode(streamed, part, length, words, stops, generator, scratch) for part in parts
    )
    for lead in leads:
        yield next(decoded) if len(lead.ids) < length else lead.ids
    streamed.close()


def _decode(
    streamed: StreamedModel,
    scripts: Sequence[Script],
    length: int,
    words: list[int],
    stops: list[int],
    generator: torch.Generator,
    scratch: Path | None,
) -> list[list[int]]:
    rows = [[script.next(0)] for script in scripts]
    cache, banned = new_cache(streamed.model, streamed.device, scratch), None
    for _ in console.track(range(length - 1), "Writing calibration text"):
        ids = torch.tensor([row[-1:] for row in rows], device=streamed.device)
        with StackedQueries():
            output = streamed.model(input_ids=ids, cache=cache, use_cache=True)
        logits = output.logits[:, -1].float()
        if banned is None:
            banned = torch.full_like(logits[0], -torch.inf)
            banned[words] = 0
        stopping = logits[:, stops]
        stopping[[not script.may_stop for script in scripts]] = -torch.inf
        logits += banned
        logits[:, stops] = stopping
        best, tokens = (t.cpu() for t in logits.topk(min(_TOP, len(words))))
        if not (chances := best.softmax(-1)).isfinite().all():
            raise ToolError("the model computes NaN or infinity; its weights are damaged")
        sampled = tokens.gather(1, torch.multinomial(chances, 1, generator=generator))
        for row, script, token in zip(rows, scripts, sampled.flatten().tolist(), strict=True):
            row.append(script.next(token))
    return rows
