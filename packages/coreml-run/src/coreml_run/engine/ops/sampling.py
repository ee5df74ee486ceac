"""Reading images at computed coordinates: grids, affine maps and boxes."""

from __future__ import annotations

import torch
from torch import Tensor

from coreml_run.engine.opdef import OpDef
from coreml_run.engine.ops.arguments import one_of
from coreml_run.engine.ops.resizing import sample_points

_BOX_MODES = (
    "CORNERS_HEIGHT_FIRST",
    "CORNERS_WIDTH_FIRST",
    "CENTER_SIZE_HEIGHT_FIRST",
    "CENTER_SIZE_WIDTH_FIRST",
)
# A box that ends on the image's edge must not fall off it by rounding.
_EDGE_TOLERANCE = 1e-3


def _pixels(x: Tensor, images: Tensor, rows: Tensor, columns: Tensor, outside: float) -> Tensor:
    """Pixels of x [B, C, H, W] at whole coordinates [N, h, w], as [N, h, w, C]."""
    height, width = x.shape[-2:]
    inside = (rows >= 0) & (rows < height) & (columns >= 0) & (columns < width)
    rows, columns = rows.long().clamp(0, height - 1), columns.long().clamp(0, width - 1)
    return x[images.reshape(-1, 1, 1), :, rows, columns].float().where(inside[..., None], outside)


def _bilinear(x: Tensor, images: Tensor, rows: Tensor, columns: Tensor, outside: float) -> Tensor:
    upper, lower = (
        torch.lerp(
            _pixels(x, images, row, columns.floor(), outside),
            _pixels(x, images, row, columns.ceil(), outside),
            (columns - columns.floor())[..., None],
        )
        for row in (rows.floor(), rows.ceil())
    )
    return torch.lerp(upper, lower, (rows - rows.floor())[..., None])


def _to_pixels(points: Tensor, size: int, coordinates_mode: str, align_corners: bool) -> Tensor:
    modes = "unnormalized", "normalized_minus_one_to_one", "normalized_zero_to_one"
    mode = one_of("coordinates_mode", coordinates_mode, *modes)
    if mode == "unnormalized":
        return points
    if mode == "normalized_minus_one_to_one":
        points = (points + 1) / 2
    return points * (size - 1) if align_corners else points * size - 0.5


def _fold(points: Tensor, size: int, padding_mode: str) -> Tensor:
    """Bring points from the padding into the image, unless the padding is a constant."""
    mode = one_of("padding_mode", padding_mode, "constant", "border", "reflection", "symmetric")
    if mode == "constant":
        return points
    if mode != "border" and size > 1:
        # The mirrors stand on the outer pixels' centres, or on their edges.
        start, span = (0.0, size - 1) if mode == "reflection" else (-0.5, size)
        points = start + span - ((points - start) % (2 * span) - span).abs()
    return points.clamp(0, size - 1)


def resample(
    x: Tensor,
    coordinates: Tensor,
    sampling_mode: str,
    padding_mode: str,
    padding_value: float,
    coordinates_mode: str,
    align_corners: bool,
) -> Tensor:
    columns, rows = (
        _fold(_to_pixels(points, size, coordinates_mode, align_corners), size, padding_mode)
        for points, size in zip(coordinates.float().unbind(-1), x.shape[:1:-1], strict=True)
    )
    images = torch.arange(len(x), device=x.device)
    if one_of("sampling_mode", sampling_mode, "bilinear", "nearest") == "nearest":
        return _pixels(x, images, rows.round(), columns.round(), padding_value).movedim(-1, 1)
    return _bilinear(x, images, rows, columns, padding_value).movedim(-1, 1)


def affine(
    x: Tensor,
    transform_matrix: Tensor,
    output_height: int,
    output_width: int,
    sampling_mode: str,
    padding_mode: str,
    padding_value: float,
    coordinates_mode: str,
    align_corners: bool,
) -> Tensor:
    """MIL defines this only for coordinates in [-1, 1] with aligned corners."""
    rows, columns = torch.meshgrid(
        torch.linspace(-1, 1, output_height, device=x.device),
        torch.linspace(-1, 1, output_width, device=x.device),
        indexing="ij",
    )
    grid = torch.stack([columns, rows, torch.ones_like(rows)], -1)
    coordinates = grid @ transform_matrix.reshape(-1, 1, 2, 3).mT
    return resample(
        x, coordinates, sampling_mode, padding_mode, padding_value, coordinates_mode, align_corners
    )


def _corners(boxes: Tensor, box_coordinate_mode: str) -> tuple[Tensor, Tensor]:
    """The first and last (row, column) of each box."""
    mode = one_of("box_coordinate_mode", box_coordinate_mode, *_BOX_MODES)
    first, second = boxes[:, :2], boxes[:, 2:]
    if mode.endswith("WIDTH_FIRST"):
        first, second = first.flip(1), second.flip(1)
    if mode.startswith("CENTER_SIZE"):
        return first - second / 2, first + second / 2
    return first, second


def crop_resize(
    x: Tensor,
    roi: Tensor | None = None,
    boxes: Tensor | None = None,
    box_indices: Tensor | None = None,
    target_height: int = 1,
    target_width: int = 1,
    normalized_coordinates: bool = False,
    spatial_scale: float = 1.0,
    box_coordinate_mode: str = "CORNERS_HEIGHT_FIRST",
    sampling_mode: str = "DEFAULT",
    pad_value: float = 0.0,
) -> Tensor:
    """Takes `roi` before iOS 17, and `boxes` with `box_indices` from then on."""
    if boxes is not None:
        images = torch.arange(len(boxes), device=x.device) if box_indices is None else box_indices
    elif roi is None:
        raise ValueError("there is neither roi nor boxes")
    elif roi.shape[2] == 5:
        images, boxes = roi.flatten(1)[:, 0], roi.flatten(1)[:, 1:]
    else:  # every box is cut from every image
        images = torch.arange(len(x), device=x.device).repeat(len(roi))
        boxes = roi.flatten(1).repeat_interleave(len(x), 0)
    if ((images < 0) | (images >= len(x))).any():
        raise ValueError(f"a box names an image outside the batch of {len(x)}")

    start, end = _corners(boxes.float() * spatial_scale, box_coordinate_mode)
    points, inside = [], []
    for axis, count in enumerate((target_height, target_width)):
        last = x.shape[2 + axis] - 1
        unit = last if normalized_coordinates else 1
        first, extent = start[:, axis, None] * unit, (end - start)[:, axis, None] * unit
        line = first + extent.sign() * sample_points(extent.abs() + 1, count, sampling_mode)
        points.append(line.clamp(0, last))
        inside.append((line - points[-1]).abs() <= _EDGE_TOLERANCE)
    crops = _bilinear(x, images.long(), points[0][:, :, None], points[1][:, None], pad_value)
    visible = inside[0][:, None, :, None] & inside[1][:, None, None, :]
    crops = crops.movedim(-1, 1).where(visible, pad_value)
    return crops if roi is None else crops.unflatten(0, (len(roi), -1))


TABLE = {"affine": OpDef(affine), "crop_resize": OpDef(crop_resize), "resample": OpDef(resample)}
