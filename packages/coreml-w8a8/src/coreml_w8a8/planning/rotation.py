"""Mix an input's channels in blocks, so that a spike in one is spread over many.

Smoothing evens out channels that are always large. A gated MLP's inner values instead spike in
another channel at each token, and no calibration set shows them all.
"""

from __future__ import annotations

from functools import cache

import numpy as np
import torch
from torch import Tensor

from ckpt_run.format.tiered_values import hadamard
from coreml_w8a8.planning.dataflow import Dataflow
from coreml_w8a8.planning.placement import Site, is_projection

_WIDTHS = (64, 16)  # Powers of four, whose matrices are exact in float16.
_MOST_WORK = 0.25  # A rotation's multiply-adds, over those of the layers that it serves.


def rotation_width(flow: Dataflow, site: Site) -> int:
    """The block size for a site that can be smoothed; 0 if it cannot be rotated."""
    shape = flow.shape(site.tensor)
    channels = shape[site.axis]
    if not channels or site.in_block or not all(is_projection(flow, op) for op in site.layers):
        return 0
    if site.layers[0].type == "linear" and shape.count(None) > 1:
        return 0  # A constant `reshape` can infer only one size.
    fits = (w for w in _WIDTHS if channels % w == 0 and rotation_work(flow, site, w) <= _MOST_WORK)
    return next(fits, 0)


def rotation_work(flow: Dataflow, site: Site, width: int) -> float:
    """Its float16 multiply-adds, as a multiple of those of the site's layers."""
    return width / sum(flow.shape(str(op.input("weight")))[0] or 1 for op in site.layers)


@cache
def rotation_matrix(width: int) -> Tensor:
    """Hadamard's, with mixed signs: a mean that all channels share would else land in one."""
    signs = np.random.RandomState(0).choice([-1, 1], width)  # This generator's stream is frozen.
    return torch.from_numpy(hadamard(width) * signs).float()


def rotate(values: Tensor, width: int) -> Tensor:
    """Along axis 1, the last that is not of size 1.

    Rotating both an input and a weight leaves their product as it was.
    """
    return (values.reshape(-1, width) @ rotation_matrix(width).T).view(values.shape)
