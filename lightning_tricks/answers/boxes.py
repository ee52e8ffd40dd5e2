"""A detector's answers, as COCO results and pictures."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from lightning_tricks.answers.base import Answers
from lightning_tricks.data.decoding import Held, read_upright
from lightning_tricks.data.folders import DRAWN_BOXES
from lightning_tricks.layers.detections import Boxes, confident
from lightning_tricks.storage.files import replacing, write_json


class BoxAnswers(Answers):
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

    def describe_one(self, index: int, image: str | Held, output: Any) -> list[Any]:
        return self._results(index, image, output)

    def _draw(self, image: str | Held, found: Boxes, path: Path) -> None:
        # It imports matplotlib, which only pictures should wait for.
        from lightning_tricks.reporting.box_plots import draw_boxes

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
