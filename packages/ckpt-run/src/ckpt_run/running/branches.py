"""Several continuations of one prompt in a single pass, so that the prompt is run once.

They lie end to end after the prompt. Each is numbered as if it came first, and a mask hides the
others from it. That needs no cache, and reads each weight once.
"""

import inspect
from collections.abc import Sequence
from itertools import chain

import torch
from torch import Tensor

from ckpt_run.running.loading import StreamedModel

MAX_TOKENS = 1536
_ATTENTION = {"attention", "full_attention", "sliding_attention"}
_PROBE_TOKENS = 4
_TOLERANCE = 1e-3


def run_branches(
    streamed: StreamedModel, prompt: list[int], branches: Sequence[list[int]]
) -> list[Tensor] | None:
    """Each branch's last hidden states. None for a model that a mask cannot steer.

    The first branch's start is run again at the end, and must come out the same.
    """
    if not _takes_a_mask(streamed, len(prompt) + max(map(len, branches))):
        return None
    parts = [prompt, *branches, branches[0][:_PROBE_TOKENS]]
    sizes = [len(part) for part in parts]
    starts = [0] + [len(prompt)] * (len(parts) - 1)
    places = [torch.arange(start, start + size) for start, size in zip(starts, sizes, strict=True)]
    owner = torch.arange(len(parts)).repeat_interleave(torch.tensor(sizes))
    visible = ((owner[:, None] == owner) | (owner == 0)).tril()
    dtype = streamed.skeleton.dtype
    mask = torch.zeros(visible.shape, dtype=dtype).masked_fill(~visible, torch.finfo(dtype).min)
    try:
        states = streamed.body(
            input_ids=torch.tensor([list(chain(*parts))], device=streamed.device),
            position_ids=torch.cat(places)[None].to(streamed.device),
            attention_mask=mask[None, None].to(streamed.device),
            use_cache=False,
        )[0][0]
    except (IndexError, RuntimeError, ValueError):  # as ALiBi's models refuse such a mask
        return None
    _, *found, again = states.split(sizes)
    first = found[0][: len(again)]
    return found if (again - first).norm() <= _TOLERANCE * first.norm() else None


def _takes_a_mask(streamed: StreamedModel, longest: int) -> bool:
    """A given mask replaces a layer's own, so no row may outgrow a window."""
    config = streamed.model.config.get_text_config()
    windows = (getattr(config, name, None) for name in ("sliding_window", "attention_chunk_size"))
    return (
        set(getattr(config, "layer_types", None) or ()) <= _ATTENTION
        and all(window >= longest for window in windows if window)
        and "position_ids" in inspect.signature(streamed.body.forward).parameters
    )
