"""How far each layer, and each run of layers, turns the hidden state."""

from collections.abc import Sequence

import torch
from torch.nn.functional import normalize

from ckpt_run.running.spool import Spool
from ckpt_run.running.stack import Stack
from ckpt_run.running.states import States
from manifest_common import Row, ToolError
from manifest_common.terminal import console

_SLAB_VALUES = 2**20


@torch.no_grad()
def boundary_distances(stack: Stack, rows: Sequence[Row], causal: bool) -> list[list[float]]:
    """Return the mean cosine distance between the inputs of layers i and j, as `[i][j]`.

    Index `depth` is the last layer's output. `[i][i + 1]` is layer i's block influence
    (Men et al., ShortGPT) and `[i][i + n]` is that of a span of n layers.
    """
    size, states = len(stack.paths) + 1, States.embed(stack, rows)
    similarity, tokens = torch.zeros(size, size, dtype=torch.float64), 0
    # A decoder's first position is an attention sink, unlike every token that is predicted from.
    first = 1 if causal else 0
    step = _SLAB_VALUES // size
    for wave in console.track(states.waves, "Scoring layers", len(states.waves)):
        spool = Spool()
        for hidden in states.trace(wave, range(size - 1)):
            unit = normalize(torch.cat([x[:, first:].flatten(0, 1) for x in hidden]).float())
            if not unit.isfinite().all():
                raise ToolError("the model computes NaN or infinity; its weights are damaged")
            spool.append(unit)
        for start in range(0, unit.numel(), step):
            part = slice(start, start + step)
            slab = torch.stack([spool.read_flat(i, part) for i in range(size)])
            similarity += slab @ slab.T
        tokens += len(unit)
    distances: list[list[float]] = (1 - similarity / tokens).clamp(min=0).tolist()
    return distances
