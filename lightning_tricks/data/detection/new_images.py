"""Preparing unlabelled images for a trained detector, without a dataset or Lightning."""

from pathlib import Path

import numpy as np
from torch import Tensor

from lightning_tricks.data.decoding import Held, image_size
from lightning_tricks.data.detection.batches import BoxBatches, View
from lightning_tricks.data.detection.boxed import BOX, BoxedImages
from lightning_tricks.data.detection.stored import Categories
from lightning_tricks.layers.detections import Boxes


class NewCanvases:
    """The part of `DetectionData` that prediction needs."""

    def __init__(self, categories: Categories, view: View) -> None:
        self.categories = categories
        self.view = view
        self.class_names = categories.classes
        self.levels = view.levels

    def without_boxes(self, images: np.ndarray, sizes: np.ndarray) -> BoxBatches:
        split = BoxedImages.of(images, sizes, np.zeros(0), np.zeros(0, BOX), self.class_names)
        return BoxBatches(split, self.view, None)

    def unlabelled_sample(self, image: str | Held) -> tuple[Tensor, Boxes]:
        """Return one image on its canvas, and a target that says where it lies there."""
        return self.without_boxes(np.array([image]), np.array([image_size(image)]))[0]

    def image_ids(self, files: list[str]) -> list[int | str]:
        """Return each file's number or name or, if two share one, its path."""
        stems = [Path(file).stem for file in files]
        names = [int(stem) if stem.isdecimal() else stem for stem in stems]
        return names if len(set(names)) == len(names) else list(files)
