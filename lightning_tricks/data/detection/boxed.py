"""Images and their boxes in a few arrays, which forked workers share without copying."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import torch
from numpy.typing import NDArray

from lightning_tricks.data.detection.coco_classes import spelt_as
from lightning_tricks.data.labelled import label_mapping
from lightning_tricks.layers.detections import Boxes

BOX = np.dtype(
    [("boxes", "f4", 4), ("labels", "i8"), ("iscrowd", "?"), ("difficult", "?"), ("area", "f4")]
)


@dataclass(frozen=True)
class BoxedImages:
    """Images before decoding.

    Attributes:
        images: Paths, or uint8 pixels shaped NHWC.
        sizes: Each one's height and width when it is upright.
        spans: The first of each one's rows in `boxes`, and the row after its last.
        boxes: Rows of the type `BOX`, in pixels.
        ids: Each one's COCO id, or None.
        classes: The names that the labels index.
    """

    images: NDArray
    sizes: NDArray[np.int64]
    spans: NDArray[np.int64]
    boxes: NDArray
    ids: NDArray
    classes: Sequence[str]

    @classmethod
    def of(
        cls,
        images: NDArray,
        sizes: NDArray,
        owners: NDArray,
        boxes: NDArray,
        classes: Sequence[str],
    ) -> Self:
        """Take the number of each box's image, in ascending order, in place of spans."""
        ends = np.searchsorted(owners, np.arange(len(images) + 1))
        spans, ids = np.stack([ends[:-1], ends[1:]], 1), np.full(len(images), None)
        return cls(images, sizes, spans, boxes, ids, classes)

    def __len__(self) -> int:
        return len(self.images)

    def target(self, index: int) -> Boxes:
        rows = self.boxes[slice(*self.spans[index])]
        return {name: torch.from_numpy(rows[name].copy()) for name in BOX.names or ()}

    def own_boxes(self) -> tuple[NDArray, NDArray[np.int64]]:
        """Return the boxes of these images, and the number of each one's image."""
        counts = self.spans[:, 1] - self.spans[:, 0]
        owners = np.repeat(np.arange(len(self)), counts)
        rows = np.arange(len(owners)) + (self.spans[:, 1] - counts.cumsum())[owners]
        return self.boxes[rows], owners

    def select(self, indices: NDArray) -> Self:
        parts = {name: getattr(self, name)[indices] for name in ("images", "sizes", "spans", "ids")}
        return replace(self, **parts)

    def relabel(self, classes: Sequence[str]) -> Self:
        """Number the labels by their names' positions in `classes`."""
        if list(classes) == list(self.classes):
            return self
        boxes = self.boxes.copy()
        boxes["labels"] = label_mapping(spelt_as(self.classes, classes), classes)[boxes["labels"]]
        return replace(self, boxes=boxes, classes=classes)
