"""Classification metrics that count every sample exactly once, also under DDP."""

from collections.abc import Mapping

import torch.nn.functional as F
from torch import Tensor
from torchmetrics import MeanMetric, Metric
from torchmetrics.classification import MulticlassCalibrationError, MulticlassConfusionMatrix

from lightning_tricks.analysis.mistakes import Answers
from lightning_tricks.analysis.scores import CALIBRATION_BINS
from lightning_tricks.answers.calibration import FOR_ONE_LABEL, Calibration
from lightning_tricks.core.ranks import EvaluatedRows
from lightning_tricks.tasks.kept_logits import KeptLogits

MAX_CONFUSION_CLASSES = 1000


def require_one_label(labels: Tensor) -> None:
    # Cross-entropy would take a row of 0 and 1 for a distribution, and say nothing.
    if labels.ndim == 2:
        raise ValueError(
            f"Classifier needs one class number for each image, but the labels are shaped "
            f"{tuple(labels.shape)}. For several labels, use MultiLabelClassifier."
        )


class ClassificationScores:
    """The metrics of one pass over one loader. Samples past `length` are ignored.

    Args:
        length: How many of this rank's samples are real, or None if all are.
        answers: A place for each sample's answer.
        kept: A place for the logits on which a temperature is to be fitted.
        calibration: If it was fitted, `calibrated` has the metrics and answers at its temperature.
    """

    def __init__(
        self,
        length: int | None,
        answers: EvaluatedRows | None = None,
        kept: KeptLogits | None = None,
        calibration: Calibration = FOR_ONE_LABEL,
    ) -> None:
        self.remaining = length
        self.answers = answers
        self.kept = kept
        self.calibration = calibration
        self.calibrated = ClassificationScores(length, answers) if calibration.images else None
        self.means: dict[str, Metric] = {}
        self.confusion: Metric | None = None

    def _size_by(self, logits: Tensor) -> None:
        classes = logits.shape[1]
        self.classes = classes
        self.calibration_error = MulticlassCalibrationError(
            classes, CALIBRATION_BINS, validate_args=False
        ).to(logits.device)
        if classes <= MAX_CONFUSION_CLASSES:
            self.confusion = MulticlassConfusionMatrix(classes, validate_args=False)
            self.confusion.to(logits.device)

    def update(self, logits: Tensor, labels: Tensor, extras: Mapping[str, Tensor]) -> None:
        """Add a batch, with further values for each sample whose means are wanted."""
        require_one_label(labels)
        if not self.means:
            self._size_by(logits)
        logits, labels = logits[: self.remaining].float(), labels[: self.remaining]
        if self.remaining is not None:
            self.remaining -= len(labels)
        if self.kept is not None:
            self.kept.add(logits, labels)
        if self.calibrated is not None:
            self.calibrated.update(logits / self.calibration.temperature, labels, {})
        elif self.answers is not None:
            self.answers.add(*Answers.of(logits, labels))
        predicted = logits.argmax(1)
        values = {
            "loss": F.cross_entropy(logits, labels, reduction="none"),
            "accuracy": predicted == labels,
        }
        if logits.shape[1] > 5:
            values["top5_accuracy"] = (logits.topk(5).indices == labels[:, None]).any(1)
        for name, value in {**values, **extras}.items():
            if name not in self.means:
                # A diverged network should show as NaN, which torchmetrics drops by default.
                self.means[name] = MeanMetric("disable").to(logits.device)
            self.means[name].update(value[: len(labels)].float())
        self.calibration_error.update(logits.softmax(1).nan_to_num(1 / logits.shape[1]), labels)
        if self.confusion is not None:
            self.confusion.update(predicted, labels)

    def compute(self) -> dict[str, Tensor]:
        """Return the scalar metrics over all ranks, each of which must call this."""
        means = {name: metric.compute() for name, metric in self.means.items()}
        return means | {"ece": self.calibration_error.compute()}

    def before_and_after(self) -> dict[str, tuple[Tensor, Tensor]]:
        """Return the metrics that a temperature changes, without it and with it."""
        before = self.compute()
        after = self.calibrated.compute() if self.calibrated else before
        return {name: (before[name], after[name]) for name in ("loss", "ece")}
