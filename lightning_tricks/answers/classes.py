"""A classifier's answers, as CSV."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from torch import Tensor

from lightning_tricks.answers.base import Answers
from lightning_tricks.storage.files import write_csv


class ClassAnswers(Answers):
    """Each file's `top_k` most probable classes and their probabilities, as CSV."""

    suffix = ".csv"
    top_k: int | None = 1

    def __init__(self, files: Sequence[str], output: Path | None, classes: Sequence[str]) -> None:
        super().__init__(files, output)
        self.classes = classes

    def _source(self, index: int) -> list[Any]:
        return [self.files[0], index] if self.is_video else [self.files[index]]

    @property
    def _source_columns(self) -> list[str]:
        return ["file", "frame"] if self.is_video else ["file"]

    def describe(self, indices: Sequence[int], prediction: Tensor) -> list[list[Any]]:
        logits = prediction[:, : len(self.classes)].float()
        probabilities = (logits / self.calibration.temperature).softmax(1)
        # Unlike `topk`, a stable sort settles a tie as `argmax` does.
        values, labels = probabilities.sort(dim=1, descending=True, stable=True)
        best = zip(labels[:, : self.top_k].tolist(), values[:, : self.top_k].tolist(), strict=True)
        rows = []
        for index, ranked in zip(indices, best, strict=True):
            row = self._source(index)
            for label, probability in zip(*ranked, strict=True):
                row += [self.classes[label], f"{probability:.6f}"]
            rows.append([row])
        return rows

    def write(self, rows: list[Any]) -> None:
        header = [*self._source_columns, "class", "probability"]
        for rank in range(2, len(self.classes[: self.top_k]) + 1):
            header += [f"class_{rank}", f"probability_{rank}"]
        write_csv(self.output, [header, *rows])

    def in_words(self, rows: list[Any]) -> list[str]:
        (row,) = rows
        return [f"{name}: {float(p):.1%}" for name, p in zip(row[1::2], row[2::2], strict=True)]


class MultiLabelAnswers(ClassAnswers):
    """Each file's classes that reach the threshold, and the probability of each class, as CSV."""

    top_k = None
    min_score: float | None = None

    def describe(self, indices: Sequence[int], prediction: Tensor) -> list[list[Any]]:
        probabilities = prediction[:, : len(self.classes)].float().sigmoid().tolist()
        return [[self._row(*pair)] for pair in zip(indices, probabilities, strict=True)]

    def _row(self, index: int, probabilities: list[float]) -> list[str]:
        pairs = zip(self.classes, probabilities, strict=True)
        found = [name for name, p in pairs if p >= self.threshold]
        return [*self._source(index), "|".join(found), *(f"{p:.6f}" for p in probabilities)]

    def write(self, rows: list[Any]) -> None:
        write_csv(self.output, [(*self._source_columns, "predicted_classes", *self.classes), *rows])

    def in_words(self, rows: list[Any]) -> list[str]:
        probabilities = zip(self.classes, map(float, rows[0][2:]), strict=True)
        lines = [f"{name}: {p:.1%}" for name, p in probabilities if p >= self.threshold]
        return lines or [f"No class has a probability of {self.threshold:.0%}."]


def class_answers(
    multi_label: bool, data: Any, files: list[str], output: Path | None, pictures: Path | None
) -> ClassAnswers:
    if pictures:
        raise ValueError("--pictures draws boxes, and a classifier finds none.")
    kind = MultiLabelAnswers if multi_label else ClassAnswers
    return kind(files, output, data.class_names)
