"""Writing a task's answers for image files."""

import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.callbacks import BasePredictionWriter
from torch import Tensor

from lightning_tricks.core.hardware import AUTOCAST
from lightning_tricks.core.ranks import from_all_ranks
from lightning_tricks.data.decoding import read_upright
from lightning_tricks.data.folders import DRAWN_BOXES
from lightning_tricks.deploy import freeze
from lightning_tricks.layers.detections import Boxes, confident
from lightning_tricks.reporting.box_plots import draw_boxes
from lightning_tricks.storage.files import replacing, write_csv, write_json
from lightning_tricks.tasks.task import KNOWN_NETWORKS


class Freezing(Callback):
    """Replaces a task's network by its frozen form once the first batch shows the shapes."""

    def __init__(self, prepared: Callable[[Tensor], Tensor] | None = None) -> None:
        self.prepared = prepared

    def on_predict_batch_start(
        self, trainer: Trainer, pl_module: Any, batch: Any, batch_idx: int, *_: Any
    ) -> None:
        network = pl_module.network
        is_known = type(network).__module__.startswith(KNOWN_NETWORKS)
        # A frozen copy would stand for one member alone.
        is_ensemble = "forward" in vars(network)
        if batch_idx == 0 and is_known and not is_ensemble:
            images = self.prepared(batch[0]) if self.prepared else batch[0]
            dtype = AUTOCAST.get(trainer.precision, images.dtype)
            calls = trainer.num_predict_batches[0] - 1
            pl_module.network = freeze(network, images, dtype=dtype, calls=calls)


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


class ClassWriter(PredictionWriter):
    """Each file's most probable class and its probability, as CSV."""

    suffix = ".csv"

    def __init__(self, files: Sequence[str], output: Path | None, classes: Sequence[str]) -> None:
        super().__init__(files, output)
        self.classes = classes

    def describe(self, indices: Sequence[int], prediction: Tensor) -> list[list[Any]]:
        probabilities, labels = prediction[:, : len(self.classes)].float().softmax(1).max(1)
        answers = zip(indices, labels.tolist(), probabilities.tolist(), strict=True)
        return [[(self.files[i], self.classes[label], f"{p:.6f}")] for i, label, p in answers]

    def write(self, rows: list[Any]) -> None:
        write_csv(self.output, [("file", "class", "probability"), *rows])


class MultiLabelWriter(ClassWriter):
    """Each file's classes that are likelier than not, and the probability of each class, as CSV."""

    def describe(self, indices: Sequence[int], prediction: Tensor) -> list[list[Any]]:
        probabilities = prediction[:, : len(self.classes)].float().sigmoid().tolist()
        return [[self._row(*pair)] for pair in zip(indices, probabilities, strict=True)]

    def _row(self, index: int, probabilities: list[float]) -> list[str]:
        found = [name for name, p in zip(self.classes, probabilities, strict=True) if p > 0.5]
        return [self.files[index], "|".join(found), *(f"{p:.6f}" for p in probabilities)]

    def write(self, rows: list[Any]) -> None:
        write_csv(self.output, [("file", "predicted_classes", *self.classes), *rows])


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
