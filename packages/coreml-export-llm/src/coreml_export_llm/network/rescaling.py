"""Hold large activations at a power of two of their size, so that they fit float16.

That changes only the exponent, and every norm undoes it, so it is exact.
"""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass

from coreml_export_llm.source.architecture import Architecture
from coreml_export_llm.source.tensors import FP16_MAX
from manifest_common import ToolError

WIDE_SCORES = 128.0  # float16 steps by 1/8 from here, which moves an attention weight by 13%
# The Neural Engine's products are reported to stop at half of float16's range.
ENGINE_LIMIT = FP16_MAX / 2

Peaks = Mapping[tuple[int, str], float]  # by branch and site


@dataclass(frozen=True)
class Room:
    """Other text will peak higher, so a value past ``trigger`` is brought within ``target``."""

    trigger: float
    target: float

    def fit(self, peak: float, scale: float = 1.0) -> float:
        """``scale``, or a smaller one if the peak needs it."""
        if peak * scale <= self.trigger:
            return scale
        return 2.0 ** -math.ceil(math.log2(peak / self.target))


ROOM = Room(trigger=2.0**15, target=2.0**14)
ENGINE_ROOM = Room(trigger=2.0**13, target=2.0**13)


@dataclass(frozen=True)
class Scales:
    """Powers of two at which one branch holds its values, so that they fit float16."""

    inner: float = 1.0  # the input and output of the branch's last projection
    stream: float = 1.0  # the residual stream, once the branch is added
    wide_scores: bool = False  # attention scores cannot be scaled, so they take float32


def unscaled(arch: Architecture) -> list[Scales]:
    return [Scales()] * (2 * len(arch.layers))


def choose_scales(arch: Architecture, peaks: Peaks, engine: bool = False) -> list[Scales]:
    """For the Neural Engine (``engine``) values are held lower, and nothing takes float32."""
    room = ENGINE_ROOM if engine else ROOM
    scales, stream = [], 1.0
    for branch in range(2 * len(arch.layers)):
        fixed, scores = peaks.get((branch, "unscaled"), 0), peaks.get((branch, "scores"), 0)
        if fixed > FP16_MAX:
            raise ToolError(
                f"layer {branch // 2} computes {fixed:.3g} where no norm follows to undo a "
                "rescaling, and float16 ends at 65,504, so this model cannot be exported"
            )
        if engine and (peak := max(fixed, scores)) > ENGINE_LIMIT:
            raise ToolError(
                f"layer {branch // 2} computes {peak:.3g} where it cannot be rescaled, and the "
                f"Neural Engine's products are reported to end at {ENGINE_LIMIT:,.0f}; "
                "build it for the GPU"
            )
        stream = room.fit(peaks[branch, "stream"], stream)
        wide = not engine and scores > WIDE_SCORES
        scales.append(Scales(room.fit(peaks[branch, "inner"]), stream, wide))
    return scales
