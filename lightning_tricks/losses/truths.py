"""A batch's true boxes in one table, and selection from it without a wait for the device."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from lightning_tricks.core.transfers import sent
from lightning_tricks.layers.boxes import sizes
from lightning_tricks.layers.detections import Boxes

# Pairs of a true and a predicted box that are compared at once: within a CPU's cache, or 1 GB.
PAIRS_ON_CPU = 2**17
PAIRS_ON_DEVICE = 2**24


class Truths(NamedTuple):
    """A row for each box, with the number of its image.

    `sure` marks those that are to be found. `crowd` and `difficult` mark others, and are None if
    the targets have no such key.
    """

    boxes: Tensor
    labels: Tensor
    images: Tensor
    sure: Tensor
    crowd: Tensor | None
    difficult: Tensor | None

    @classmethod
    def of(cls, targets: Sequence[Boxes]) -> "Truths":
        parts = [target["boxes"].as_subclass(Tensor).reshape(-1, 4) for target in targets]
        boxes = torch.cat(parts).float()
        labels = torch.cat([target["labels"] for target in targets]).long()
        images = torch.repeat_interleave(torch.tensor([len(part) for part in parts]))
        has_area = (sizes(boxes) > 0).all(1)
        crowd = _marked(targets, "iscrowd", has_area)
        difficult = _marked(targets, "difficult", has_area)
        sure = has_area
        for unsure in crowd, difficult:
            if unsure is not None:
                sure = sure & ~unsure
        # Rows that do not count still pass through the loss, so they must be harmless.
        unit_box = torch.arange(4, device=boxes.device) // 2
        boxes = boxes.where(has_area[:, None], unit_box)
        return cls(boxes, labels * sure, sent(images, boxes.device), sure, crowd, difficult)

    def check(self, classes: int) -> None:
        """Raise for a label that the network does not have. This waits for the device."""
        if wrong := [label for label in self.labels.tolist() if not 0 <= label < classes]:
            raise ValueError(
                f"The network has the classes 0 to {classes - 1}, but a label is {wrong[0]}."
            )

    def near(
        self, among: Tensor, predicted: Tensor, is_near: Callable[[Tensor, Tensor], Tensor]
    ) -> Tensor:
        """Tell which predicted boxes are near a true box of their image that `among` marks.

        Args:
            among: A flag for each true box.
            predicted: Boxes, shaped (images, predictions, 4).
            is_near: Takes true and predicted boxes that broadcast against each other.
        """
        (rows,), counts = places_of(among)
        if not len(rows):
            return among.new_zeros(predicted.shape[:2])
        # A box without area is near nothing.
        boxes = self.boxes[rows] * counts[:, None]
        chunks = [(boxes, self.images[rows])]
        if not torch.compiler.is_compiling():
            pairs = PAIRS_ON_CPU if predicted.is_cpu else PAIRS_ON_DEVICE
            length = max(1, pairs // predicted.shape[1])
            chunks = list(zip(*(part.split(length) for part in chunks[0]), strict=True))
        # With each coordinate in a plane of its own, the arithmetic is vectorised.
        planes = predicted.permute(2, 0, 1).contiguous()
        hits = predicted.new_zeros(predicted.shape[:2])
        for true, images in chunks:
            others = planes.index_select(1, images).permute(1, 2, 0)
            hits.index_add_(0, images, is_near(true[:, None], others).to(hits.dtype))
        return hits > 0


def _marked(targets: Sequence[Boxes], name: str, among: Tensor) -> Tensor | None:
    if not any(name in target for target in targets):
        return None
    flags = [
        target[name] if name in target else torch.zeros_like(target["labels"]) for target in targets
    ]
    return torch.cat(flags).bool() & among


def places_of(mask: Tensor) -> tuple[Sequence[Tensor], Tensor]:
    """Return indices along each axis that cover a mask's true places, and which of them are true.

    Leaving out the false ones would make the host wait and break a graph, so only the CPU does.
    """
    if mask.is_cpu and not torch.compiler.is_compiling():
        places = mask.nonzero()
        return places.unbind(1), mask.new_ones(len(places))
    axes = [torch.arange(length, device=mask.device) for length in mask.shape]
    return [axis.flatten() for axis in torch.meshgrid(axes, indexing="ij")], mask.flatten()
