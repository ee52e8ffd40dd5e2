"""Collecting a detector's answers for one pass over one loader, also under DDP."""

from collections.abc import Sequence

import torch
from matplotlib.figure import Figure
from torch import Tensor

from lightning_tricks.analysis.average_precision import AveragePrecision, average_precision
from lightning_tricks.analysis.box_matches import match
from lightning_tricks.analysis.calibration import THRESHOLDS, best_threshold
from lightning_tricks.answers.calibration import Calibration
from lightning_tricks.core.ranks import from_all_ranks, in_dataset_order
from lightning_tricks.layers.boxes import move_boxes
from lightning_tricks.layers.detections import Boxes
from lightning_tricks.reporting.box_plots import plot_boxed_images

SHOWN_IMAGES = 6


def _in_original_pixels(found: Boxes, true: Boxes) -> tuple[Boxes, Boxes]:
    """Undo the resizing, since COCO's small, medium and large are sizes in the file."""
    if "original" not in true:
        return found, true
    frames = true["frame"].float(), true["original"].float()
    return (
        found | {"boxes": move_boxes(found["boxes"].float(), *frames)},
        true | {"boxes": move_boxes(true["boxes"].float(), *frames)},
    )


class DetectionScores:
    """Keeps detections and true boxes. Images past `length` are ignored."""

    def __init__(self, length: int | None, ranks: int) -> None:
        self.length, self.ranks = length, ranks
        self.pairs: list[tuple[Boxes, Boxes]] = []
        self.images: list[Tensor] = []

    def update(self, images: Tensor, detections: list[Boxes], targets: Sequence[Boxes]) -> None:
        self.images += images[: SHOWN_IMAGES - len(self.images)].float().cpu()
        for pair in zip(detections, targets, strict=True):
            found, true = (
                {k: v.as_subclass(Tensor).cpu() for k, v in side.items() if isinstance(v, Tensor)}
                for side in pair
            )
            self.pairs.append((found, true))

    def compute(self) -> AveragePrecision:
        """Return the scores over all ranks, each of which must call this."""
        pairs = [_in_original_pixels(*pair) for pair in self.pairs[: self.length]]
        detections, targets = zip(*in_dataset_order(pairs, self.ranks), strict=True)
        return average_precision(detections, targets)

    def calibration(self, lowest: float) -> Calibration | None:
        """Find the threshold with the best F1, from `lowest` on. Every rank must call this."""
        matches = [match(*pair) for pair in self.pairs[: self.length]]
        true = [score for each in matches for score in each.truths["scores"].tolist()]
        false = [score for each in matches for score in each.false["scores"].tolist()]
        shards = from_all_ranks((len(matches), torch.tensor(true), torch.tensor(false)), self.ranks)
        images, true_scores, false_scores = zip(*shards, strict=True)
        candidates = [value for value in THRESHOLDS if value >= lowest]
        threshold = best_threshold(torch.cat(true_scores), torch.cat(false_scores), candidates)
        return None if threshold is None else Calibration(threshold=threshold, images=sum(images))

    def figure(self, names: Sequence[str]) -> Figure:
        """Draw the first images, with true boxes in white."""
        found, true = zip(*self.pairs, strict=True)
        return plot_boxed_images(self.images, found, true, names)
