"""Box geometry. A box is x1, y1, x2, y2 in pixels, along the last axis."""

import torch
from torch import Tensor


def centres(boxes: Tensor) -> Tensor:
    return (boxes[..., :2] + boxes[..., 2:]) / 2


def sizes(boxes: Tensor) -> Tensor:
    return boxes[..., 2:] - boxes[..., :2]


def areas(boxes: Tensor) -> Tensor:
    # The backward pass of `prod` looks for zeros, which makes the host wait.
    return (boxes[..., 2] - boxes[..., 0]) * (boxes[..., 3] - boxes[..., 1])


def corners(centre: Tensor, size: Tensor) -> Tensor:
    return torch.cat([centre - size / 2, centre + size / 2], -1)


def intersection(first: Tensor, second: Tensor) -> Tensor:
    """Return the shared areas of two sets of boxes, which broadcast against each other."""
    width, height = (
        first[..., axis + 2]
        .minimum(second[..., axis + 2])
        .sub_(first[..., axis].maximum(second[..., axis]))
        for axis in (0, 1)
    )
    return width.clamp_min_(0) * height.clamp_min_(0)


def iou(first: Tensor, second: Tensor) -> Tensor:
    """Return intersection over union, likewise."""
    shared = intersection(first, second)
    return shared / (areas(first) + areas(second)).sub_(shared).clamp_min_(1e-9)


def centred_iou(first: Tensor, second: Tensor) -> Tensor:
    """Return the IoU of each of some widths and heights with each of others, on one centre."""
    shared = first[:, None].minimum(second).prod(-1)
    return shared / (first.prod(-1)[:, None] + second.prod(-1) - shared)


def move_boxes(boxes: Tensor, source: Tensor, target: Tensor) -> Tensor:
    """Scale and shift boxes as it takes to turn the box `source` into the box `target`."""
    scale = (sizes(target) / sizes(source)).repeat(2)
    return (boxes - source[:2].repeat(2)) * scale + target[:2].repeat(2)


def clip_boxes(boxes: Tensor, frame: Tensor) -> Tensor:
    return boxes.clamp(frame[:2].repeat(2), frame[2:].repeat(2))
