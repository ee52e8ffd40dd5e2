"""Writing a task's answers for image files."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.callbacks import BasePredictionWriter
from torch import Tensor

from lightning_tricks.core.hardware import AUTOCAST
from lightning_tricks.core.ranks import from_all_ranks
from lightning_tricks.data.decoding import read_upright
from lightning_tricks.data.folders import DRAWN_BOXES
from lightning_tricks.deploy import freeze
from lightning_tricks.layers.detections import SHOWN_SCORE, Boxes, confident
from lightning_tricks.reporting.box_plots import draw_boxes
from lightning_tricks.storage.files import replacing, write_csv, write_json
from lightning_tricks.tasks.task import KNOWN_NETWORKS

#: The probability above which one of several labels is given.
LIKELY = 0.5


def freeze_network(task: Any, images: Tensor, dtype: torch.dtype, calls: float) -> None:
    """Replace a task's network by its frozen form, unless it is a user's own or an ensemble."""
    network = task.network
    is_known = type(network).__module__.startswith(KNOWN_NETWORKS)
    # A frozen copy would stand for one member alone.
    is_ensemble = "forward" in vars(network)
    if is_known and not is_ensemble:
        prepared = task.prepared(images) if hasattr(task, "prepared") else images
        task.network = freeze(network, prepared, dtype=dtype, calls=calls)


class Freezing(Callback):
    """Replaces a task's network by its frozen form once the first batch shows the shapes."""

    def on_predict_batch_start(
        self, trainer: Trainer, pl_module: Any, batch: Any, batch_idx: int, *_: Any
    ) -> None:
        if batch_idx == 0:
            dtype = AUTOCAST.get(trainer.precision, batch[0].dtype)
            freeze_network(pl_module, batch[0], dtype, trainer.num_predict_batches[0] - 1)


class PredictionWriter(BasePredictionWriter):
    """Collects rows for each file on all ranks, and writes them in the files' order."""

    suffix: str

    def __init__(self, files: Sequence[str], output: Path | None) -> None:
        super().__init__("batch")
        self.files = files
        self.output = output or Path(f"predictions{self.suffix}")
        if self.output.suffix.lower() != self.suffix or self.output.is_dir():
            raise ValueError(f"--output must name a {self.suffix} file, not {output}.")
        self.rows: dict[int, list[Any]] = {}

    def describe(self, indices: Sequence[int], prediction: Any) -> list[list[Any]]:
        """Return the rows of each image of a batch."""
        raise NotImplementedError

    def write(self, rows: list[Any]) -> None:
        raise NotImplementedError

    def in_words(self, rows: list[Any]) -> list[str]:
        """Return the lines that tell a person the answer for a single image."""
        raise NotImplementedError

    def write_on_batch_end(
        self,
        trainer: Trainer,
        pl_module: LightningModule,
        prediction: Any,
        batch_indices: Sequence[int] | None,
        *_: Any,
    ) -> None:
        assert batch_indices is not None
        self.rows.update(zip(batch_indices, self.describe(batch_indices, prediction), strict=True))

    def on_predict_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        joined = {
            index: rows
            for own in from_all_ranks(self.rows, trainer.world_size)
            for index, rows in own.items()
        }
        if trainer.is_global_zero:
            self.write([row for index in sorted(joined) for row in joined[index]])
            if len(self.files) == 1:
                print(*self.in_words(joined[0]), sep="\n")


class ClassWriter(PredictionWriter):
    """Each file's `top_k` most probable classes and their probabilities, as CSV."""

    suffix = ".csv"
    top_k: int | None = 1

    def __init__(self, files: Sequence[str], output: Path | None, classes: Sequence[str]) -> None:
        super().__init__(files, output)
        self.classes = classes

    def describe(self, indices: Sequence[int], prediction: Tensor) -> list[list[Any]]:
        probabilities = prediction[:, : len(self.classes)].float().softmax(1)
        # Unlike `topk`, a stable sort settles a tie as `argmax` does.
        values, labels = probabilities.sort(dim=1, descending=True, stable=True)
        best = zip(labels[:, : self.top_k].tolist(), values[:, : self.top_k].tolist(), strict=True)
        rows = []
        for index, ranked in zip(indices, best, strict=True):
            row = [self.files[index]]
            for label, probability in zip(*ranked, strict=True):
                row += [self.classes[label], f"{probability:.6f}"]
            rows.append([row])
        return rows

    def write(self, rows: list[Any]) -> None:
        header = ["file", "class", "probability"]
        for rank in range(2, len(self.classes[: self.top_k]) + 1):
            header += [f"class_{rank}", f"probability_{rank}"]
        write_csv(self.output, [header, *rows])

    def in_words(self, rows: list[Any]) -> list[str]:
        (row,) = rows
        return [f"{name}: {float(p):.1%}" for name, p in zip(row[1::2], row[2::2], strict=True)]


class MultiLabelWriter(ClassWriter):
    """Each file's classes that are likelier than not, and the probability of each class, as CSV."""

    top_k = None

    def describe(self, indices: Sequence[int], prediction: Tensor) -> list[list[Any]]:
        probabilities = prediction[:, : len(self.classes)].float().sigmoid().tolist()
        return [[self._row(*pair)] for pair in zip(indices, probabilities, strict=True)]

    def _row(self, index: int, probabilities: list[float]) -> list[str]:
        found = [name for name, p in zip(self.classes, probabilities, strict=True) if p > LIKELY]
        return [self.files[index], "|".join(found), *(f"{p:.6f}" for p in probabilities)]

    def write(self, rows: list[Any]) -> None:
        write_csv(self.output, [("file", "predicted_classes", *self.classes), *rows])

    def in_words(self, rows: list[Any]) -> list[str]:
        probabilities = zip(self.classes, map(float, rows[0][2:]), strict=True)
        lines = [f"{name}: {p:.1%}" for name, p in probabilities if p > LIKELY]
        return lines or ["No class is likelier than not."]


def class_writer(
    multi_label: bool, data: Any, files: list[str], output: Path | None, pictures: Path | None
) -> ClassWriter:
    if pictures:
        raise ValueError("--pictures draws boxes, and a classifier finds none.")
    writer = MultiLabelWriter if multi_label else ClassWriter
    return writer(files, output, data.class_names)


class DetectionWriter(PredictionWriter):
    """COCO results, and on request a copy of each image with its confident boxes."""

    suffix = ".json"

    def __init__(
        self, files: list[str], output: Path | None, data: Any, pictures: Path | None
    ) -> None:
        super().__init__(files, output)
        self.categories, self.ids, self.pictures = data.categories, data.image_ids(files), pictures
        self.levels = getattr(data, "levels", None)
        self.folder = Path(os.path.commonpath([Path(file).absolute().parent for file in files]))
        if pictures and pictures.resolve().is_relative_to(self.folder.resolve()) and len(files) > 1:
            raise ValueError(f"--pictures must lie outside {self.folder}, which holds the input.")

    def describe(self, indices: Sequence[int], prediction: list[Boxes]) -> list[list[Any]]:
        return [self._results(*pair) for pair in zip(indices, prediction, strict=True)]

    def _results(self, index: int, found: Boxes) -> list[dict[str, Any]]:
        file, names = self.files[index], self.categories.classes
        found = {key: values[found["labels"] < len(names)].cpu() for key, values in found.items()}
        if self.pictures:
            name = Path(file).absolute().relative_to(self.folder)
            with replacing(self.pictures / f"{name}{DRAWN_BOXES}") as temporary:
                picture = draw_boxes(
                    read_upright(file, levels=self.levels), confident(found), names
                )
                picture.save(temporary, "jpeg", quality=90)
        columns = (found[key].tolist() for key in ("boxes", "scores", "labels"))
        return [
            {
                "image_id": self.ids[index],
                "category_id": self.categories.category_ids[label],
                "bbox": [round(value, 3) for value in (x1, y1, x2 - x1, y2 - y1)],
                "score": round(score, 6),
                "file_name": file,
                "category_name": names[label],
            }
            for (x1, y1, x2, y2), score, label in zip(*columns, strict=True)
        ]

    def write(self, rows: list[Any]) -> None:
        write_json(self.output, rows, indent=None)

    def in_words(self, rows: list[Any]) -> list[str]:
        lines = [
            "{category_name}: {score:.1%}, {2:.0f}x{3:.0f} at {0:.0f}, {1:.0f}".format(
                *row["bbox"], **row
            )
            for row in rows
            if row["score"] >= SHOWN_SCORE
        ]
        return lines or [f"No box scores {SHOWN_SCORE:.0%}."]
