"""The op table: every ML Program op that the PyTorch backend can run, by its MIL name.

`const`, `read_state` and `write_state` are not here; the dispatch loop handles them. Where an op
changed between iOS versions, one function covers them all and reads `ctx.opset` if it must.
"""

from coreml_run.engine.opdef import OpDef
from coreml_run.engine.ops import (
    activation,
    compression,
    control_flow,
    convolution,
    creation,
    detection,
    elementwise,
    indexing,
    linear,
    normalization,
    random,
    recurrent,
    reduction,
    resizing,
    sampling,
    shaping,
    slicing,
)

OPS: dict[str, OpDef] = {
    **activation.TABLE,
    **compression.TABLE,
    **control_flow.TABLE,
    **convolution.TABLE,
    **creation.TABLE,
    **detection.TABLE,
    **elementwise.TABLE,
    **indexing.TABLE,
    **linear.TABLE,
    **normalization.TABLE,
    **random.TABLE,
    **recurrent.TABLE,
    **reduction.TABLE,
    **resizing.TABLE,
    **sampling.TABLE,
    **shaping.TABLE,
    **slicing.TABLE,
}

__all__ = ["OPS"]
