"""Finding the images of a pass again, for the pictures of a report."""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from lightning.pytorch import Trainer
from PIL import Image

from lightning_tricks.core.pixels import to_bytes
from lightning_tricks.data.split_data import SplitData

NO_PICTURES = "There are pictures only of a whole split of ImageData or DetectionData."


@dataclass
class ScoredImages:
    """A split's images as the network saw them, and their names, by row."""

    dataset: Any
    names: list[str]

    @classmethod
    def of(cls, trainer: Trainer, split: str, count: int) -> "ScoredImages | None":
        """Return them only if it is certain that the `count` results are theirs, in order."""
        data = getattr(trainer, "datamodule", None)
        loader = trainer.test_dataloaders if split == "test" else trainer.val_dataloaders
        if not isinstance(data, SplitData):
            return None
        dataset = data.dataset(split)
        root = f"{Path(data.root).expanduser()}{os.sep}"
        names = [name.removeprefix(root) for name in data.image_names(split)]
        is_whole = getattr(loader, "dataset", None) is dataset and len(names) == count
        return cls(dataset, names) if is_whole else None

    def picture(self, row: int, side: int) -> tuple[Image.Image, float]:
        """Return an image scaled to this long side, and the factor."""
        pixels = self.dataset[row][0]
        pixels = to_bytes(pixels) if pixels.is_floating_point() else pixels
        image = Image.fromarray(pixels.expand(3, -1, -1).permute(1, 2, 0).numpy())
        zoom = side / max(image.size)
        width, height = (max(1, round(length * zoom)) for length in image.size)
        return image.resize((width, height)), zoom
