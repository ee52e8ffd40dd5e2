"""Deciding which predictions answer for which true boxes."""

from typing import NamedTuple

import torch
from torch import Tensor

from lightning_tricks.layers.boxes import centred_iou, centres, corners, iou, sizes
from lightning_tricks.layers.recorded import RecordedModule
from lightning_tricks.layers.yolo_head import Grid, Predictions
from lightning_tricks.losses.truths import Truths, places_of


class Pairs(NamedTuple):
    """Pairs of a prediction within an image and a true box; of two for one, the later wins.

    Only the `valid` ones count. The others pad them to a length that is known in advance.
    """

    predictions: Tensor
    truths: Tensor
    valid: Tensor


class Assignment(NamedTuple):
    """`ignored`, shaped (images, predictions), marks those that are not to be called background."""

    pairs: Pairs
    ignored: Tensor


def joined(parts: list[Pairs]) -> Pairs:
    return Pairs(*(torch.cat(column) for column in zip(*parts, strict=True)))


class BestAnchor(RecordedModule):
    """Darknet's rule: a box goes to the anchor most like it, in the cell that holds its centre."""

    def forward(self, predictions: Predictions, boxes: Tensor, truths: Truths) -> Assignment:
        pairs = joined([self.pairs(grid, truths) for grid in predictions.grids])
        limits = torch.cat(
            [boxes.new_full((g.count,), g.head.ignore_threshold) for g in predictions.grids]
        )
        ignored = truths.near(truths.sure, boxes, lambda true, found: iou(true, found) > limits)
        return Assignment(pairs, ignored)

    def pairs(self, grid: Grid, truths: Truths) -> Pairs:
        """Return one head's predictions, and the boxes that they answer for."""
        likeness = centred_iou(sizes(truths.boxes), grid.head.anchors.float())
        suited = grid.head.own(self.suits(likeness), 1) & truths.sure[:, None]
        (owners, slots), valid = places_of(suited)
        cells = (centres(truths.boxes[owners]) / grid.stride).long()
        return Pairs(grid.index(grid.clamped(cells), slots), owners, valid)

    def suits(self, likeness: Tensor) -> Tensor:
        """Tell from their centred IoU which anchors suit each box."""
        anchors = torch.arange(likeness.shape[1], device=likeness.device)
        return likeness.argmax(1, keepdim=True) == anchors


class NearbyAnchors(BestAnchor):
    """A box also goes to every other similar anchor, and to the two nearest cells if they reach it.

    More positives make a short run learn faster. Neighbours need a network whose `reach` is over 1.

    Args:
        threshold: Centred IoU from which an anchor is similar.
    """

    def __init__(self, threshold: float = 0.3) -> None:
        super().__init__()
        self.threshold = threshold

    def suits(self, likeness: Tensor) -> Tensor:
        return super().suits(likeness) | (likeness > self.threshold)

    def pairs(self, grid: Grid, truths: Truths) -> Pairs:
        own = super().pairs(grid, truths)
        slots = (own.predictions - grid.first) % len(grid.head.mask)
        place = centres(truths.boxes[own.truths]) / grid.stride
        steps = torch.where(place % 1 < 0.5, -1, 1) * torch.eye(2, device=place.device)[:, None]
        cells = (place.floor() + steps).long()
        usable = (
            ((place - cells - 0.5).abs() < grid.head.reach / 2)
            & (cells >= 0)
            & (cells < grid.shape)
        )
        (axes, rows), valid = places_of(usable.all(2) & own.valid)
        neighbours = grid.index(grid.clamped(cells[axes, rows]), slots[rows])
        # A box's own cell comes last, so that it wins against being another's neighbour.
        return joined([Pairs(neighbours, own.truths[rows], valid), own])


class DualThresholds(BestAnchor):
    """Faster R-CNN's rule: an anchor is positive above one IoU, and negative below another.

    A box also keeps its best anchor. Predictions in between are ignored.
    """

    def __init__(self, positive: float = 0.7, negative: float = 0.3) -> None:
        super().__init__()
        self.positive, self.negative = positive, negative

    def forward(self, predictions: Predictions, boxes: Tensor, truths: Truths) -> Assignment:
        priors = predictions.priors
        anchors = corners((priors.cells + 0.5) * priors.strides, priors.anchors)
        overlaps = iou(truths.boxes[:, None], anchors)
        sure = truths.sure[:, None]
        (owners, chosen), valid = places_of((overlaps > self.positive) & sure)
        best = [self.pairs(grid, truths) for grid in predictions.grids]
        near = ((overlaps > self.negative) & sure).to(boxes.dtype)
        ignored = boxes.new_zeros(boxes.shape[:2]).index_add_(0, truths.images, near) > 0
        return Assignment(joined([Pairs(chosen, owners, valid), *best]), ignored)
