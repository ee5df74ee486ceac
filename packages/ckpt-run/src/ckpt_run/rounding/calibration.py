"""Run calibration rows through a model one block at a time, quantizing each block with GPTQ.

The solver is our own, in float32, since torchao's needs CUDA. The model's own `forward` supplies
masks and positions, and each block calibrates on the outputs of the quantized blocks before it. The
grids are fixed beforehand, by a search over clipped ranges.
"""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path

import torch
from torch import Tensor, nn

from ckpt_run.resources import Needs
from ckpt_run.rounding.feedback import SQUARES_HELD, add_products, mirror
from ckpt_run.rounding.int4 import gptq, restore_int4
from ckpt_run.running.footprint import Footprint, RowSizes
from ckpt_run.running.loading import StreamedModel
from ckpt_run.running.stack import NotAStack, Stack
from ckpt_run.running.states import States
from manifest_common import Checkpoint, Row, ToolError
from manifest_common.terminal import console


def calibration_needs(model: Footprint, rows: RowSizes) -> Needs:
    running = model.loaded(keep=False) + model.recorded(rows) + 2 * model.one_batch(rows)
    # Rounding holds about five copies of the matrices that share an input, which are half a block.
    solving = max((SQUARES_HELD - 1) * model.largest_square, 5 * model.largest_block // 2)
    memory = running + model.block_squares + model.largest_square + solving
    return Needs(0, 2 * model.states(rows.tokens), memory)


@torch.no_grad()
def calibrate_int4(
    checkpoint: Checkpoint,
    rows: Sequence[Row],
    keys: Iterable[str],
    group_size: int,
    device: object = "cpu",
    task: str | None = None,
    scratch: Path | None = None,
) -> Iterator[tuple[str, dict[str, Tensor]]]:
    """Yield portable int4, as [out, in], for those of the stored `keys` that the rows reach."""
    streamed = StreamedModel(checkpoint, device, task=task, keep=False)
    try:
        stack = Stack(streamed)
    except NotAStack as error:
        raise NotAStack(
            f"{error}, so it can be quantized only without --calib or --samples"
        ) from None
    names = {key: str(streamed.skeleton.target(key)).rpartition(".")[0] for key in keys}
    by_layer = [
        {k: streamed.model.get_submodule(n) for k, n in names.items() if n.startswith(f"{path}.")}
        for path in stack.paths
    ]
    while by_layer and not by_layer[-1]:
        by_layer.pop()
    states = States.embed(stack, rows, scratch, keep=True)
    for index, linears in console.track(enumerate(by_layer), "Calibrating", len(by_layer)):
        passes = (stack.run(batch, hidden, [index]) for batch, hidden in states)
        for sharing, hessian in _hessians(linears, passes).items():
            if not hessian.isfinite().all():
                raise ToolError(
                    f"the inputs of {sharing[0]} are not finite on the calibration rows"
                )
            yield from _solve({key: _matrix(linears[key]) for key in sharing}, hessian, group_size)
        # The next block calibrates on what the quantized ones before it really produce.
        if index + 1 < len(by_layer):
            states = states.through([index])
    streamed.release()


def _matrix(linear: nn.Module) -> Tensor:
    weight = linear.get_parameter("weight")
    return weight if isinstance(linear, nn.Linear) else weight.T  # GPT-2's Conv1D is [in, out]


def _hessians(
    linears: Mapping[str, nn.Module], passes: Iterable[object]
) -> dict[tuple[str, ...], Tensor]:
    """XᵀX of each linear's inputs. Linears that read one tensor, like Q, K and V, share theirs."""
    if not linears:
        return {}
    # The input is kept with its readers, so that its id is not reused meanwhile.
    seen: dict[int, tuple[Tensor, list[str]]] = {}

    def note(key: str, _: nn.Module, args: tuple[Tensor, ...]) -> None:
        seen.setdefault(id(args[0]), (args[0], []))[1].append(key)

    hooks = [
        linear.register_forward_pre_hook(partial(note, key)) for key, linear in linears.items()
    ]
    sums: dict[tuple[str, ...], Tensor] = {}
    for _ in passes:
        for inputs, readers in seen.values():
            tokens = inputs.flatten(0, -2)
            width = tokens.shape[1]
            if (sharing := tuple(readers)) not in sums:
                sums[sharing] = tokens.new_zeros(width, width)
            add_products(sums[sharing], tokens)
        seen.clear()
    for hook in hooks:
        hook.remove()
    for total in sums.values():
        mirror(total)

    uses = [key for sharing in sums for key in sharing]
    if len(uses) == len(set(uses)):
        return sums
    # Some linear was called in different company from one batch to the next.
    return {
        (key,): torch.stack([total for sharing, total in sums.items() if key in sharing]).sum(dim=0)
        for key in dict.fromkeys(uses)
    }


def _solve(
    weights: Mapping[str, Tensor], hessian: Tensor, group_size: int
) -> Iterator[tuple[str, dict[str, Tensor]]]:
    """Quantize weights that share their inputs as one matrix, and give them their new values."""
    stacked = gptq(torch.cat(list(weights.values())), hessian, group_size)
    start = 0
    for key, weight in weights.items():
        parts = {part: tensor[start : start + len(weight)] for part, tensor in stacked.items()}
        weight.copy_(restore_int4(**parts))
        start += len(weight)
        yield key, parts
