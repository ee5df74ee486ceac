"""How far each layer, and each run of layers, turns the hidden state."""

from collections.abc import Sequence

import torch
from torch.nn.functional import normalize

from ckpt_run.running.stack import Stack
from manifest_common import Row
from manifest_common.terminal import console


def boundary_distances(stack: Stack, rows: Sequence[Row], causal: bool) -> list[list[float]]:
    """Return the mean cosine distance between the inputs of layers i and j, as `[i][j]`.

    Index `depth` is the last layer's output. `[i][i + 1]` is layer i's block influence
    (Men et al., ShortGPT) and `[i][i + n]` is that of a span of n layers.
    """
    size = len(stack.paths) + 1
    similarity, tokens = torch.zeros(size, size, dtype=torch.float64), 0
    # A decoder's first position is an attention sink, unlike every token that is predicted from.
    first = int(causal)
    for batch in console.track(list(stack.batches(rows)), "Scoring layers"):
        states = [batch.embedded]
        for index in range(len(stack.paths)):
            states.append(stack.run(batch, states[-1], [index]))
        unit = torch.stack([normalize(s[:, first:].float(), dim=-1).flatten() for s in states])
        similarity += (unit @ unit.T).cpu()
        tokens += batch.inputs["input_ids"][:, first:].numel()
    distances: list[list[float]] = (1 - similarity / tokens).clamp(min=0).tolist()
    return distances
