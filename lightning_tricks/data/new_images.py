"""Preparing unlabelled images for a trained classifier, without a dataset or Lightning."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from lightning_tricks.core.notices import warn
from lightning_tricks.data.batches import FinishBatch
from lightning_tricks.data.decoding import Held, read_image
from lightning_tricks.data.image_format import CLIPPED, ImageFormat, clipped_images
from lightning_tricks.data.labelled import LabelledImages
from lightning_tricks.data.levels import Levels


class NewImages:
    """The part of `ImageData` that prediction needs."""

    def __init__(self, format: ImageFormat, transform: Callable[[Tensor], Tensor] | None) -> None:
        self.format = format
        self.transform = transform
        self.class_names = format.classes
        self.multi_label = format.multi_label
        self.levels = format.levels
        self._finish = FinishBatch(format)

    def unlabelled_sample(self, image: str | Held) -> tuple[Tensor, None]:
        """Return one image as the network takes it, and no label."""
        pixels = read_image(image, self.format.channels, self.format.size, self.format.levels)
        if self.transform:
            pixels = self.transform(pixels)
        images, _ = self._finish((pixels[None], torch.zeros(1)))
        return images[0], None


def warn_of_clipped(files: list[str], levels: Levels | None) -> None:
    unlabelled = LabelledImages(np.array(files), np.zeros(len(files), np.int64), [])
    if clipped := clipped_images(unlabelled, levels):
        warn(f"{CLIPPED}: {len(clipped):,}, such as {clipped[0]}.")
