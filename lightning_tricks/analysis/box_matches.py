"""Which detections hit a true box, by COCO's rule at one IoU."""

from typing import NamedTuple

import torch

from lightning_tricks.layers.boxes import areas, intersection, iou
from lightning_tricks.layers.detections import Boxes

MIN_OVERLAP = 0.5
NEVER_FOUND = -1.0


class Matches(NamedTuple):
    """One image's errors at any threshold, since a detection never displaces a better one.

    Attributes:
        truths: The boxes that are to be found. Each has the score of the detection that hit it.
        false: The detections that hit nothing, not even a crowd or a difficult box.
    """

    truths: Boxes
    false: Boxes


def match(found: Boxes, true: Boxes) -> Matches:
    boxes = true["boxes"].view(-1, 4).float()
    labels = true["labels"]
    unmarked = torch.zeros(len(labels), dtype=torch.bool)
    is_crowd = true.get("iscrowd", unmarked).bool()
    is_ignored = is_crowd | true.get("difficult", unmarked).bool()
    detected = found["boxes"].float()[:, None]
    within = intersection(detected, boxes) / areas(detected).clamp_min(1e-9)
    overlaps = within.where(is_crowd, iou(detected, boxes))
    overlaps *= (found["labels"][:, None] == labels) & (overlaps >= MIN_OVERLAP)

    scores = torch.full((len(labels),), NEVER_FOUND)
    is_false = torch.ones(len(detected), dtype=torch.bool)
    order = found["scores"].argsort(descending=True, stable=True)
    for row in order[overlaps.any(1)[order]].tolist():
        free = overlaps[row] * (is_crowd | (scores == NEVER_FOUND))
        wanted = free * ~is_ignored
        if free.any():
            scores[(wanted if wanted.any() else free).argmax()] = found["scores"][row]
            is_false[row] = False
    truths = {"boxes": boxes, "labels": labels, "scores": scores}
    return Matches(
        {key: values[~is_ignored] for key, values in truths.items()},
        {key: found[key][is_false] for key in truths},
    )
