"""From predictions to a short list of boxes."""

from dataclasses import dataclass

from torch import Tensor

from lightning_tricks.core.transfers import sent
from lightning_tricks.layers.box_coding import BoxCoding
from lightning_tricks.layers.boxes import clip_boxes, iou, move_boxes
from lightning_tricks.layers.yolo_head import CLASSES, OBJECTNESS, Predictions

Boxes = dict[str, Tensor]
# Suppression takes quadratic time, so it sees only so many candidates for each box that may stay.
CANDIDATES_PER_DETECTION = 10
SHOWN_SCORE = 0.25


@dataclass(frozen=True)
class Selection:
    """Which predictions become detections. A score is σ(objectness) · σ(class).

    Attributes:
        min_score: Lowest score that is kept.
        max_overlap: IoU above which the weaker of two boxes of a class is suppressed. A box may
            thus stay under several classes.
        limit: Most boxes for an image.
        voting: A box that stays becomes the mean, weighted by score, of those of its class that
            overlap it by this IoU (arXiv 1505.01749).
    """

    min_score: float
    max_overlap: float
    limit: int
    voting: float | None = None

    def candidates(self, predictions: Predictions, coding: BoxCoding) -> list[Boxes]:
        """Return each image's best `boxes`, `scores` and `labels`, overlaps and all."""
        results = []
        for logits in predictions.logits.float():
            objectness = logits[:, OBJECTNESS].sigmoid()
            (likely,) = (objectness > self.min_score).nonzero().T
            scores = objectness[likely, None] * logits[likely, CLASSES:].sigmoid()
            rows, labels, scores = self._best(scores)
            chosen = likely[rows]
            boxes = coding(logits[chosen], predictions.priors.select(chosen))
            results.append({"boxes": boxes, "scores": scores, "labels": labels})
        return results

    def among(self, boxes: Tensor, scores: Tensor) -> Boxes:
        """Return the detections among one image's decoded boxes, with a score for each class."""
        rows, labels, best = self._best(scores)
        return self.suppress({"boxes": boxes[rows], "scores": best, "labels": labels})

    def _best(self, scores: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Return the rows, the columns and the values of the highest scores."""
        rows, labels = (scores > self.min_score).nonzero().T
        count = min(len(rows), CANDIDATES_PER_DETECTION * self.limit)
        values, best = scores[rows, labels].topk(count)
        return rows[best], labels[best], values

    def suppress(self, candidates: Boxes) -> Boxes:
        """Return the detections among the candidates of one image, best first."""
        # Importing torchvision takes seconds, which an exported classifier need not wait for.
        from torchvision.ops import batched_nms

        # On the host, because MPS lacks the float64 that keeps classes apart and votes exact.
        boxes, scores, labels = (candidates[key].cpu() for key in ("boxes", "scores", "labels"))
        kept = batched_nms(boxes.double(), scores.double(), labels, self.max_overlap)[: self.limit]
        final = boxes[kept]
        if self.voting is not None:
            voters = (iou(final[:, None], boxes) >= self.voting) & (labels[kept, None] == labels)
            weights = (voters * scores).scatter_(1, kept[:, None], scores[kept, None])
            final = (weights.double() @ boxes.double()).float() / weights.sum(1, keepdim=True)
        found = {"boxes": final, "scores": scores[kept], "labels": labels[kept]}
        return {key: sent(values, candidates[key].device) for key, values in found.items()}


def confident(found: Boxes, min_score: float = SHOWN_SCORE) -> Boxes:
    """Return the detections that are worth showing to a person."""
    return {key: values[found["scores"] >= min_score] for key, values in found.items()}


def on_original(found: Boxes, target: Boxes) -> Boxes:
    """Move detections from the target's `frame` on a canvas into its `original` image."""
    original = target["original"].float()
    moved = move_boxes(found["boxes"], target["frame"].float(), original)
    return found | {"boxes": clip_boxes(moved, original)}
