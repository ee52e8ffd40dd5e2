"""YOLOv3's loss, and the parts that can replace its terms."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torchvision.ops import sigmoid_focal_loss

from lightning_tricks.layers.box_coding import BoxCoding, cross_entropy
from lightning_tricks.layers.boxes import areas, centres, intersection, iou, sizes
from lightning_tricks.layers.detections import Boxes
from lightning_tricks.layers.recorded import RecordedModule
from lightning_tricks.layers.yolo_head import CLASSES, OBJECTNESS, Predictions
from lightning_tricks.losses.assigners import BestAnchor, Pairs
from lightning_tricks.losses.truths import Truths

# A prediction that lies in a crowd, or matches a difficult box, by this much is not background.
UNSURE_OVERLAP = 0.5
EPSILON = 1e-7


class BinaryObjectness(RecordedModule):
    """Darknet's objectness loss: cross-entropy with 1 for an assigned prediction, else 0."""

    def forward(self, logits: Tensor, assigned: Tensor, overlaps: Tensor) -> Tensor:
        return cross_entropy(logits, assigned)


class OverlapObjectness(RecordedModule):
    """Cross-entropy with the IoU of an assigned prediction, so that tight boxes rank first."""

    def forward(self, logits: Tensor, assigned: Tensor, overlaps: Tensor) -> Tensor:
        return cross_entropy(logits, overlaps)


class FocalObjectness(RecordedModule):
    """torchvision's focal loss, without its class weight (arXiv 1708.02002)."""

    def __init__(self, gamma: float = 2.0) -> None:
        super().__init__()
        self.gamma = gamma

    def forward(self, logits: Tensor, assigned: Tensor, overlaps: Tensor) -> Tensor:
        return sigmoid_focal_loss(logits, assigned.to(logits), alpha=-1, gamma=self.gamma)


class CompleteIoULoss(RecordedModule):
    """The complete IoU loss on the decoded boxes (arXiv 1911.08287), times `weight`."""

    def __init__(self, weight: float = 2.0) -> None:
        super().__init__()
        self.weight = weight

    def forward(self, predicted: Tensor, true: Tensor) -> Tensor:
        # torchvision's selects by a mask, which makes the host wait.
        overlap = iou(predicted, true)
        hull = predicted[:, 2:].maximum(true[:, 2:]) - predicted[:, :2].minimum(true[:, :2])
        distance = (centres(predicted) - centres(true)).square().sum(1)
        shape = (2 / math.pi * (_aspect_angle(true) - _aspect_angle(predicted))).square()
        trade_off = (shape / (1 - overlap + shape + EPSILON)).detach()
        offset = distance / (hull.square().sum(1) + EPSILON)
        return self.weight * (1 - overlap + offset + trade_off * shape)


def _aspect_angle(boxes: Tensor) -> Tensor:
    width, height = sizes(boxes).unbind(1)
    return torch.atan2(width, height.clamp_min(EPSILON))


class YOLOLoss(nn.Module):
    """The loss whose gradients Darknet writes, summed over predictions and averaged over images.

    Args:
        box_coding: Decodes boxes, and has the loss on their logits.
        assigner: Pairs predictions with true boxes.
        objectness_loss: Takes the logits, which are assigned, and their IoU with their boxes.
        box_loss: Takes decoded and true boxes, in place of the coding's loss.
    """

    def __init__(
        self,
        box_coding: BoxCoding | None = None,
        assigner: nn.Module | None = None,
        objectness_loss: nn.Module | None = None,
        box_loss: nn.Module | None = None,
    ) -> None:
        super().__init__()
        self.box_coding, self.assigner = box_coding or BoxCoding(), assigner or BestAnchor()
        self.objectness_loss, self.box_loss = objectness_loss or BinaryObjectness(), box_loss

    def forward(
        self, predictions: Predictions, targets: Sequence[Boxes] | Truths
    ) -> dict[str, Tensor]:
        """Return the `box`, `objectness` and `class` terms. `Truths` must have been checked."""
        logits = predictions.logits
        images, count, channels = logits.shape
        if isinstance(targets, Truths):
            truths = targets
        else:
            truths = Truths.of(targets)
            truths.check(channels - CLASSES)
        with torch.no_grad():
            decoded = self.box_coding(logits, predictions.priors)
            pairs, ignored = self.assigner(predictions, decoded, truths)
            ignored = _with_unsure(ignored, decoded, truths)
            rows = _positives(pairs, truths, logits)
            overlap = iou(decoded.flatten(0, 1)[rows.places], rows.boxes).where(rows.valid, 0)
            overlaps = logits.new_zeros(images * count).index_add_(0, rows.places, overlap)

        positives = logits.flatten(0, 1).index_select(0, rows.places)
        priors = predictions.priors.select(rows.places % count)
        if self.box_loss is None:
            weights = 2 - (sizes(rows.boxes) / predictions.image_size).prod(1)
            box = weights * self.box_coding.loss(positives, priors, rows.boxes)
        else:
            box = self.box_loss(self.box_coding(positives, priors), rows.boxes)
        objectness = self.objectness_loss(
            logits[..., OBJECTNESS], rows.assigned, overlaps.view(images, count)
        )
        terms = {
            "box": box.where(rows.valid, 0),
            "objectness": objectness * (rows.assigned | ~ignored),
            "class": cross_entropy(positives[:, CLASSES:], rows.classes).sum(1) * rows.valid,
        }
        return {name: term.sum() / images for name, term in terms.items()}


class _Positives(NamedTuple):
    """A valid row for each prediction that answers for a box, among rows of padding."""

    places: Tensor
    valid: Tensor
    boxes: Tensor
    classes: Tensor
    #: The same predictions as a mask, shaped (images, predictions).
    assigned: Tensor


def _positives(pairs: Pairs, truths: Truths, logits: Tensor) -> _Positives:
    """Where boxes collide, the later gives the place and all give their classes."""
    images, count, channels = logits.shape
    places = truths.images[pairs.truths] * count + pairs.predictions
    order = torch.arange(len(places), device=places.device)
    last = places.new_full((images * count,), -1)
    last.scatter_reduce_(0, places, order.where(pairs.valid, -1), "amax")
    assigned = last >= 0
    # There is a row for each pair or for each prediction, whichever are fewer.
    if len(places) <= len(last):
        winners = last[places]
        row_of_pair = winners.clamp_min(0)
        valid = winners == order
        owners = pairs.truths
    else:
        row_of_pair = places
        places = torch.arange(len(last), device=last.device)
        valid = assigned
        owners = pairs.truths[last.clamp_min(0)]
    classes = logits.new_zeros(len(places), channels - CLASSES)
    cells = row_of_pair * classes.shape[1] + truths.labels[pairs.truths]
    classes.view(-1).scatter_reduce_(0, cells, pairs.valid.to(classes.dtype), "amax")
    return _Positives(places, valid, truths.boxes[owners], classes, assigned.view(images, count))


def _with_unsure(ignored: Tensor, decoded: Tensor, truths: Truths) -> Tensor:
    if truths.crowd is not None:
        ignored = ignored | truths.near(truths.crowd, decoded, _lies_within)
    if truths.difficult is not None:
        ignored = ignored | truths.near(truths.difficult, decoded, _matches)
    return ignored


def _lies_within(crowds: Tensor, predicted: Tensor) -> Tensor:
    return intersection(crowds, predicted) > UNSURE_OVERLAP * areas(predicted)


def _matches(difficult: Tensor, predicted: Tensor) -> Tensor:
    return iou(difficult, predicted) > UNSURE_OVERLAP
