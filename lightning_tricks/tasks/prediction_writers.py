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
from lightning_tricks.data.decoding import Held, read_upright
from lightning_tricks.data.folders import DRAWN_BOXES
from lightning_tricks.deploy import freeze
from lightning_tricks.layers.detections import Boxes, confident
from lightning_tricks.reporting.box_plots import draw_boxes
from lightning_tricks.storage.files import replacing, write_csv, write_json
from lightning_tricks.tasks.calibration import Calibration, in_use
from lightning_tricks.tasks.task import KNOWN_NETWORKS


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
    """Collects rows for each file on all ranks, and writes them in the files' order.

    Attributes:
        calibration: The model's, unless the user chose a `min_score`.
        is_video: Whether the one file is a video, and an index is the number of a frame.
    """

    suffix: str
    calibration: Calibration
    is_video = False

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

    def describe_frame(self, number: int, image: str | Held, output: Any) -> list[Any]:
        """Return the rows of one frame of a video."""
        return self.describe([number], output[None])[0]

    @property
    def threshold(self) -> float:
        assert self.calibration.threshold is not None
        return self.calibration.threshold

    def write(self, rows: list[Any]) -> None:
        raise NotImplementedError

    def in_words(self, rows: list[Any]) -> list[str]:
        """Return the lines that tell a person the answer for a single image."""
        raise NotImplementedError

    def on_predict_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        # The checkpoint is loaded by now, and `Freezing` has not yet replaced the weights.
        self.calibration = in_use(pl_module, getattr(self, "min_score", None))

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


class MultiLabelWriter(ClassWriter):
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


def class_writer(
    multi_label: bool, data: Any, files: list[str], output: Path | None, pictures: Path | None
) -> ClassWriter:
    if pictures:
        raise ValueError("--pictures draws boxes, and a classifier finds none.")
    writer = MultiLabelWriter if multi_label else ClassWriter
    return writer(files, output, data.class_names)


class DetectionWriter(PredictionWriter):
    """COCO results, and on request a copy of each image with the boxes that reach the threshold.

    AP needs the weak boxes too, so the results lose them only to the user's own `min_score`.
    """

    suffix = ".json"
    min_score: float | None = None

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
        pairs = zip(indices, prediction, strict=True)
        return [self._results(index, self.files[index], found) for index, found in pairs]

    def describe_frame(self, number: int, image: str | Held, output: Any) -> list[Any]:
        return self._results(number, image, output)

    def _draw(self, image: str | Held, found: Boxes, path: Path) -> None:
        picture = read_upright(image, levels=self.levels)
        picture = draw_boxes(picture, confident(found, self.threshold), self.categories.classes)
        with replacing(path) as temporary:
            picture.save(temporary, "jpeg", quality=90)

    def _results(self, index: int, image: str | Held, found: Boxes) -> list[dict[str, Any]]:
        file = self.files[0 if self.is_video else index]
        names = self.categories.classes
        found = {key: values[found["labels"] < len(names)].cpu() for key, values in found.items()}
        if self.min_score is not None:
            found = confident(found, self.min_score)
        if self.pictures:
            name = Path(file).absolute().relative_to(self.folder)
            number = f".{index:06d}" if self.is_video else ""
            self._draw(image, found, self.pictures / f"{name}{number}{DRAWN_BOXES}")
        frame = {"frame": index} if self.is_video else {}
        columns = (found[key].tolist() for key in ("boxes", "scores", "labels"))
        return [
            {
                "image_id": index if self.is_video else self.ids[index],
                "category_id": self.categories.category_ids[label],
                "bbox": [round(value, 3) for value in (x1, y1, x2 - x1, y2 - y1)],
                "score": round(score, 6),
                "file_name": file,
                **frame,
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
            if row["score"] >= self.threshold
        ]
        return lines or [f"No box scores {self.threshold:.0%}."]
