"""What the output maps of a YOLO network mean."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, Self

import torch
from torch import Tensor, nn

from lightning_tricks.core.transfers import filled

# The channels of each anchor: x, y, width, height, objectness, and then the classes.
OBJECTNESS, CLASSES = 4, 5


class YOLOHead(nn.Module):
    """Marks its input as an output of the network.

    Args:
        anchors: Widths and heights in input pixels, those of the other heads included.
        mask: The anchors that this head predicts.
        ignore_threshold: IoU with a true box above which a prediction is not called background.
        reach: Side of the square, in cells, in which a centre can lie; Darknet's `scale_x_y`.
    """

    anchors: Tensor

    def __init__(
        self, anchors: Tensor, mask: Sequence[int], ignore_threshold: float, reach: float
    ) -> None:
        super().__init__()
        self.register_buffer("anchors", anchors)
        self.mask, self.ignore_threshold, self.reach = list(mask), ignore_threshold, reach

    def forward(self, features: Tensor) -> Tensor:
        return features

    def own(self, values: Tensor, dim: int) -> Tensor:
        """Return this head's part of values that have an entry for each anchor along `dim`."""
        # A list as an index would be copied to the device, and the host would wait.
        return torch.stack([values.select(dim, anchor) for anchor in self.mask], dim)


class Priors(NamedTuple):
    """For each prediction, x and y of its cell, its stride and its anchor; and its reach."""

    cells: Tensor
    strides: Tensor
    anchors: Tensor
    reach: Tensor

    def select(self, indices: Tensor) -> "Priors":
        return Priors(*(part[indices] for part in self))


@dataclass
class Grid:
    """One head's cells. Its predictions start at `first`, ordered by row, column and anchor."""

    head: YOLOHead
    shape: Tensor  # columns, rows
    stride: Tensor
    first: int
    count: int

    def clamped(self, cells: Tensor) -> Tensor:
        return cells.clamp_min(0).minimum(self.shape - 1)

    def index(self, cells: Tensor, slots: Tensor) -> Tensor:
        return (
            self.first + (cells[:, 1] * self.shape[0] + cells[:, 0]) * len(self.head.mask) + slots
        )


@dataclass
class Predictions:
    """The logits of all heads, shaped (images, predictions, 5 + classes), and their places."""

    logits: Tensor
    priors: Priors
    grids: list[Grid]
    image_size: Tensor  # width, height

    @classmethod
    def of(cls, maps: Sequence[Tensor], heads: Sequence[YOLOHead], size: Sequence[int]) -> Self:
        """Flatten the maps that a network made from images of `size`, height first."""
        device = maps[0].device
        image_size = filled([size[1], size[0]], torch.float32, device)
        logits, priors, grids = [], [], []
        for values, head in zip(maps, heads, strict=True):
            count, channels, rows, columns = values.shape
            logits.append(values.permute(0, 2, 3, 1).reshape(count, -1, channels // len(head.mask)))
            shape = filled([columns, rows], torch.long, device)
            first = sum(part.shape[1] for part in logits[:-1])
            grids.append(Grid(head, shape, image_size / shape, first, logits[-1].shape[1]))
            cells = torch.cartesian_prod(*(torch.arange(n, device=device) for n in (rows, columns)))
            parts = cells.flip(1)[:, None], grids[-1].stride, head.own(head.anchors, 0)
            parts = torch.broadcast_tensors(*parts, image_size.new_full((), head.reach))
            priors.append([part.float().flatten(0, 1) for part in parts])
        joined = torch.cat(logits, 1)
        joined = joined.to(torch.promote_types(joined.dtype, torch.float32))
        return cls(joined, Priors(*map(torch.cat, zip(*priors, strict=True))), grids, image_size)
