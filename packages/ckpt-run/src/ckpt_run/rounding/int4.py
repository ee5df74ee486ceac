"""Asymmetric int4 in groups: the grid, rounding to it, and the portable packing."""

from dataclasses import dataclass

import torch
from torch import Tensor

from ckpt_run.rounding.feedback import Feedback

LEVELS = 15
# Small enough that a float32 copy stays in a CPU's cache.
_CPU_CHUNK_ELEMENTS = 1 << 18
_GPU_CHUNK_ELEMENTS = 1 << 25
_FLOAT16_SMALLEST = 2.0**-24
# Fractions of a group's range to try. Clipping its extremes buys finer steps for the rest.
_SHRINKS = (1.0, 0.96, 0.92, 0.88, 0.84, 0.8, 0.75, 0.7)


def row_chunks(tensor: Tensor) -> list[slice]:
    """Slices that cover the rows of a matrix, sized for its device."""
    rows, columns = tensor.shape
    budget = _CPU_CHUNK_ELEMENTS if tensor.device.type == "cpu" else _GPU_CHUNK_ELEMENTS
    step = max(1, budget // columns)
    return [slice(start, start + step) for start in range(0, rows, step)]


@dataclass(frozen=True)
class Grid:
    """The sixteen values `scale * (q - zero_point)` of each group. Both are float32 [N, K/G]."""

    scale: Tensor
    zero_point: Tensor

    def nearest(self, groups: Tensor) -> Tensor:
        """The codes, as floats, of values shaped [N, K/G, G]."""
        codes = (groups / self.scale[..., None]).round_()
        return codes.add_(self.zero_point[..., None]).clamp_(0, LEVELS)

    def values(self, codes: Tensor) -> Tensor:
        return (codes - self.zero_point[..., None]).mul_(self.scale[..., None])


def _grid_over(low: Tensor, high: Tensor) -> Grid:
    # Exact in both 16-bit types: Core ML takes float16 scales, and the CUDA kernel bfloat16.
    scale = ((high - low) / LEVELS).bfloat16().half().float().clamp(min=_FLOAT16_SMALLEST)
    return Grid(scale, (-low / scale).round().clamp(0, LEVELS))


def fit_grid(weight: Tensor, group_size: int, importance: Tensor | None = None) -> Grid:
    """Span each group's range or, given each column's importance, the part that errs least."""
    groups = weight.view(len(weight), -1, group_size)
    low, high = groups.amin(dim=2).clamp(max=0), groups.amax(dim=2).clamp(min=0)
    best = _grid_over(low, high)
    if importance is None:
        return best
    for rows in row_chunks(weight):
        least = torch.full_like(low[rows], torch.inf)
        for shrink in _SHRINKS:
            grid = _grid_over(low[rows] * shrink, high[rows] * shrink)
            miss = grid.values(grid.nearest(groups[rows])).sub_(groups[rows])
            error = miss.square_().mul_(importance.view(-1, group_size)).sum(dim=2)
            better = error < least
            least = torch.where(better, error, least)
            best.scale[rows] = torch.where(better, grid.scale, best.scale[rows])
            best.zero_point[rows] = torch.where(better, grid.zero_point, best.zero_point[rows])
    return best


def pack(codes: Tensor, grid: Grid) -> dict[str, Tensor]:
    """The stored tensors for [N, K] codes: even columns in the low nibble."""
    codes = codes.to(torch.uint8)
    return {
        "qdata": (codes[:, 0::2] | codes[:, 1::2] << 4).contiguous(),
        "scale": grid.scale.half().contiguous(),
        "zero_point": grid.zero_point.to(torch.uint8).contiguous(),
    }


def unpack(qdata: Tensor) -> Tensor:
    """The [N, K] uint8 codes."""
    return torch.stack((qdata & 0x0F, qdata >> 4), dim=2).flatten(1)


def round_int4(weight: Tensor, group_size: int) -> dict[str, Tensor]:
    """Round each value to the nearest of its group's grid."""
    pieces = []
    for rows in row_chunks(weight):
        values = weight[rows].float().contiguous()
        grid = fit_grid(values, group_size)
        pieces.append(pack(grid.nearest(values.view(len(values), -1, group_size)).flatten(1), grid))
    return {part: torch.cat([piece[part] for piece in pieces]) for part in pieces[0]}


def gptq(weight: Tensor, hessian: Tensor, group_size: int) -> dict[str, Tensor]:
    """Round a float32 weight with error feedback, given XᵀX of its inputs X.

    Each group's grid is fixed beforehand, so groups stay contiguous and need no permutation.
    """
    feedback = Feedback.of(hessian)
    grid = fit_grid(weight, group_size, feedback.importance)
    scales, zeros = grid.scale.T.contiguous().unbind(), grid.zero_point.T.contiguous()
    lowest, highest = (-zeros).unbind(), (LEVELS - zeros).unbind()

    def nearest(index: int, column: Tensor) -> Tensor:
        group = index // group_size
        steps = (column / scales[group]).round_().clamp_(lowest[group], highest[group])
        return steps.mul_(scales[group])

    values = feedback.round(weight, nearest)
    return pack(grid.nearest(values.view(len(values), -1, group_size)).flatten(1), grid)


def restore_int4(qdata: Tensor, scale: Tensor, zero_point: Tensor) -> Tensor:
    """The float32 values of packed rows."""
    codes = unpack(qdata).view(*scale.shape, -1).float()
    return Grid(scale.float(), zero_point.float()).values(codes).flatten(1)
