"""Exported ONNX files that answer as the tasks do."""

from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from lightning_tricks.answers.base import Answers
from lightning_tricks.answers.boxes import BoxAnswers
from lightning_tricks.answers.calibration import (
    FOR_BOXES,
    FOR_ONE_LABEL,
    FOR_SEVERAL_LABELS,
    Calibration,
)
from lightning_tricks.answers.classes import class_answers
from lightning_tricks.layers.detections import Boxes, Selection, on_original


class OnnxTask(nn.Module):
    """Runs a session of ONNX Runtime, on the CPU."""

    default_calibration: Calibration

    def __init__(self, session: Any) -> None:
        super().__init__()
        self.session = session
        self._calibration: Calibration | None = None

    def fitted_calibration(self) -> Calibration | None:
        return self._calibration

    def keep_calibration(self, calibration: Calibration) -> None:
        self._calibration = calibration

    def forward(self, images: Tensor) -> list[Tensor]:
        outputs = self.session.run(None, {"images": images.cpu().contiguous().numpy()})
        return [torch.from_numpy(output).to(images.device) for output in outputs]


class OnnxClassifier(OnnxTask):
    def __init__(self, session: Any, multi_label: bool) -> None:
        super().__init__(session)
        self.multi_label = multi_label
        self.default_calibration = FOR_SEVERAL_LABELS if multi_label else FOR_ONE_LABEL

    def predict_step(self, batch: Any, batch_idx: int) -> Tensor:
        # The graph has divided them already, and this step returns plain logits in every task.
        calibration = self._calibration or self.default_calibration
        return self(batch[0])[0] * calibration.temperature

    def answers(
        self, data: Any, files: list[str], output: Path | None, pictures: Path | None
    ) -> Answers:
        return class_answers(self.multi_label, data, files, output, pictures)


class OnnxDetector(OnnxTask):
    """`suppressed_below` is the lowest score of a file that suppresses by itself."""

    default_calibration = FOR_BOXES

    def __init__(self, session: Any, selection: Selection, suppressed_below: float | None) -> None:
        super().__init__(session)
        self.selection = selection
        self.suppressed_below = suppressed_below
        if suppressed_below is not None:
            self.keep_calibration(Calibration(threshold=suppressed_below))

    def predict_step(self, batch: Any, batch_idx: int) -> list[Boxes]:
        images, targets = batch
        outputs = self(images)
        if self.suppressed_below is None:
            detections = list(map(self.selection.among, *outputs))
        else:
            detections = [self._rows_of(index, *outputs) for index in range(len(images))]
        return list(map(on_original, detections, targets))

    def _rows_of(
        self, index: int, image: Tensor, boxes: Tensor, scores: Tensor, labels: Tensor
    ) -> Boxes:
        best_first = scores.argsort(descending=True, stable=True)
        rows = best_first[image[best_first] == index][: self.selection.limit]
        return {"boxes": boxes[rows], "scores": scores[rows], "labels": labels[rows]}

    def answers(
        self, data: Any, files: list[str], output: Path | None, pictures: Path | None
    ) -> Answers:
        return BoxAnswers(files, output, data, pictures)
