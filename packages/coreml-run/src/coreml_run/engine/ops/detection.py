"""Ops that end a vision model by turning scores into a class or a set of boxes."""

from __future__ import annotations

import math

import torch
from torch import Tensor

from coreml_run.engine.opdef import Context, OpDef


def classify(
    probabilities: Tensor, classes: list[str | int]
) -> tuple[str | int, dict[str | int, float]]:
    if probabilities.numel() != len(classes):
        raise ValueError(f"there are {probabilities.numel()} scores for {len(classes)} classes")
    scores: dict[str | int, float] = {}
    for label, score in zip(classes, probabilities.flatten().tolist(), strict=True):
        # Classes may share a name, as ImageNet's two cranes do. The name gets the best score.
        if label not in scores or score > scores[label] or math.isnan(score):
            scores[label] = score
    return classes[int(probabilities.argmax())], scores


def _survivors(
    boxes: Tensor, scores: Tensor, iou_limit: float, min_score: float, count: int, per_class: bool
) -> list[int]:
    """Greedy suppression among one image's boxes [B, 4] with scores [B, K], best first."""
    best, label = scores.max(1)
    centre, size = boxes[:, :2], boxes[:, 2:].abs()
    low, high, area = centre - size / 2, centre + size / 2, size.prod(1)
    waiting = best.argsort(descending=True, stable=True)
    waiting = waiting[best[waiting] >= min_score]
    kept: list[int] = []
    while len(waiting) and len(kept) < count:
        top, waiting = int(waiting[0]), waiting[1:]
        kept.append(top)
        sides = torch.minimum(high[top], high[waiting]) - torch.maximum(low[top], low[waiting])
        shared = sides.clamp(min=0).prod(1)
        overlaps = shared / (area[top] + area[waiting] - shared) > iou_limit
        if per_class:
            overlaps &= label[waiting] == label[top]
        waiting = waiting[~overlaps]
    # Core ML returns the best box even when it is under the score threshold.
    return kept or [int(best.argmax())]


def non_maximum_suppression(
    ctx: Context,
    boxes: Tensor,
    scores: Tensor,
    iou_threshold: float,
    max_boxes: int,
    score_threshold: float = -math.inf,
    per_class_suppression: bool = False,
) -> tuple[Tensor, ...]:
    # iOS 17 moved the boxes to the last axis, and dropped the score threshold and the count.
    if ctx.opset >= 17:
        boxes, scores = boxes.mT, scores.mT
    indices = torch.full((len(boxes), max_boxes), -1)
    for row, image_boxes, image_scores in zip(indices, boxes.cpu(), scores.cpu(), strict=True):
        kept = _survivors(
            image_boxes,
            image_scores,
            iou_threshold,
            score_threshold,
            max_boxes,
            per_class_suppression,
        )
        row[: len(kept)] = torch.tensor(kept)
    indices = indices.to(boxes.device)
    found = indices >= 0
    boxes, scores = (
        values.take_along_dim(indices.clamp(min=0)[..., None], 1).where(found[..., None], 0.0)
        for values in (boxes, scores)
    )
    if ctx.opset >= 17:
        return boxes.mT, scores.mT, indices
    return boxes, scores, indices, found.sum(1)


TABLE = {
    "classify": OpDef(classify),
    "non_maximum_suppression": OpDef(non_maximum_suppression),
}
