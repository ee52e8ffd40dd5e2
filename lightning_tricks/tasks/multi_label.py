"""Classification in which an image may have any number of labels."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, NoReturn

import torch
import torch.nn.functional as F
from torch import Tensor
from torchmetrics.functional.classification import binary_average_precision

from lightning_tricks.analysis.calibration import best_threshold
from lightning_tricks.answers.calibration import FOR_SEVERAL_LABELS, LIKELY, Calibration
from lightning_tricks.core.ranks import EvaluatedRows
from lightning_tricks.reporting.page import Section
from lightning_tricks.tasks.classification_report import calibration_section, multi_label_sections
from lightning_tricks.tasks.classifier import Classifier
from lightning_tricks.tasks.scored_images import ScoredImages
from lightning_tricks.tasks.step_parts import step_part


def as_targets(labels: Tensor, logits: Tensor) -> Tensor:
    """Return a 0 or 1 for each logit, from those or from one class for each image."""
    if labels.ndim == 1:
        return torch.zeros_like(logits).scatter_(1, labels[:, None], 1.0)
    if labels.shape != logits.shape:
        raise ValueError(
            f"The labels are shaped {tuple(labels.shape)} and the logits {tuple(logits.shape)}. "
            "Each image needs a 0 or 1 for each of the network's classes."
        )
    return labels.to(logits.dtype)


def _average_precision(logits: Tensor, truth: Tensor) -> Tensor:
    # Only their order matters, and a sigmoid would round large logits to one value.
    ranks = logits.unique(return_inverse=True)[1]
    return binary_average_precision(ranks / len(logits), truth.long(), validate_args=False)


def _decision_scores(found: Tensor, truth: Tensor) -> dict[str, Tensor]:
    hits = (found & truth).sum(0)
    marks = found.sum(0) + truth.sum(0)
    present = truth.any(0)
    return {
        "f1": (2 * hits[present] / marks[present]).mean(),
        "micro_f1": 2 * hits.sum() / marks.sum().clamp(min=1),
        "accuracy": (found == truth).all(1).float().mean(),
    }


def multi_label_scores(logits: Tensor, targets: Tensor) -> dict[str, Tensor]:
    """Score a whole split. Means over classes leave out those that no image of it shows."""
    truth = targets > 0.5
    present = truth.any(0).nonzero()[:, 0]
    precisions = [_average_precision(logits[:, c], truth[:, c]) for c in present.tolist()]
    has_diverged = bool(logits.isnan().any())
    return {
        "loss": F.binary_cross_entropy_with_logits(logits, targets),
        "map": torch.tensor(math.nan if has_diverged else precisions).mean(),
        **_decision_scores(logits > 0, truth),
    }


def _before_and_after(
    logits: Tensor, targets: Tensor, threshold: float
) -> dict[str, tuple[Tensor, Tensor]]:
    """Return the scores that a threshold changes, at a half and at this one."""
    before = _decision_scores(logits > 0, targets > 0.5)
    after = _decision_scores(logits.sigmoid() >= threshold, targets > 0.5)
    return {name: (before[name], after[name]) for name in before}


class MultiLabelScores(EvaluatedRows):
    """The logits and targets of one pass over one loader."""

    def __init__(self, length: int | None, ranks: int, calibration: Calibration) -> None:
        super().__init__(length, ranks)
        self.calibration = calibration
        self.threshold = LIKELY if calibration.threshold is None else calibration.threshold

    def update(self, logits: Tensor, labels: Tensor, extras: Mapping[str, Tensor]) -> None:
        self.add(logits.float(), as_targets(labels, logits.float()))


class MultiLabelClassifier(Classifier):
    """Train a network to say of each class whether an image shows it, by binary cross-entropy.

    It takes the arguments of `Classifier`. `class_weights` multiply the loss of the labels that
    are present, and `balanced` makes those weigh as much as the absent ones. `label_smoothing`
    moves each target towards ½.

    Validation and test log `loss`, `map` (mean average precision), `f1` (the mean over classes),
    `micro_f1` and `accuracy` (the share of images with every label right). Each validation of a fit
    also fits a threshold, by `micro_f1`. Under `test/` the last three are at that
    threshold, beside `test/uncalibrated_f1` and so on, which are at ½.
    """

    monitor = "val/map"
    multi_label = True
    default_calibration = FOR_SEVERAL_LABELS

    def balancing_weights(self, counts: Sequence[int]) -> list[float]:
        total = len(self.trainer.train_dataloader.dataset)  # type: ignore[union-attr]
        return [max(1, total - count) / max(1, count) for count in counts]

    @step_part
    def score_targets(self, logits: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
        targets = as_targets(labels, logits)
        smoothed = targets + self.label_smoothing * (0.5 - targets)
        weights = self.loss_weights(logits)
        loss = F.binary_cross_entropy_with_logits(logits, smoothed, pos_weight=weights)
        return loss, ((logits > 0) == (targets > 0.5)).all(1).float().mean()

    def loss_of_each(self, logits: Tensor, labels: Tensor) -> Tensor:
        targets = as_targets(labels, logits)
        return F.binary_cross_entropy_with_logits(logits, targets, reduction="none").mean(1)

    def new_collector(self, length: int | None, dataloader_idx: int) -> MultiLabelScores:
        return MultiLabelScores(length, self.trainer.world_size, self.scored_calibration())

    def scores_of(self, collector: Any, split: str, is_main: bool) -> dict[str, Any]:
        logits, targets = collector.columns()
        if is_main and self.is_calibrating:
            self._fit_threshold(logits.sigmoid(), targets > 0.5)
        scores = multi_label_scores(logits, targets)
        if split == "test" and collector.calibration.images:
            changed = _before_and_after(logits, targets, collector.threshold)
            for name, (before, after) in changed.items():
                scores[name] = after
                scores[f"uncalibrated_{name}"] = before
        return {f"{split}/{name}": value for name, value in scores.items()}

    def _fit_threshold(self, probabilities: Tensor, truth: Tensor) -> None:
        if threshold := best_threshold(probabilities[truth], probabilities[~truth], usual=LIKELY):
            self.keep_calibration(Calibration(threshold=threshold, images=len(truth)))

    def report_sections(self, collector: Any, split: str) -> list[Section]:
        logits, targets = collector.columns()
        images = ScoredImages.of(self.trainer, split, len(logits))
        names = self.class_names(logits.shape[1])
        changed = _before_and_after(logits, targets, collector.threshold)
        return [
            calibration_section(collector.calibration, changed, split),
            *multi_label_sections(logits, targets, collector.threshold, names, images),
        ]

    @property
    def log_probabilities(self) -> NoReturn:
        """Absent, since whatever asks for it takes the classes to exclude each other."""
        raise AttributeError("log_probabilities")

    def expected_initial_loss(self, data: Any) -> float:
        return math.log(2)
