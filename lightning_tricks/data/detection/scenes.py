"""A detection dataset that needs no files: scenes composed from scikit-learn's digits."""

import numpy as np
import torch
from PIL import Image

from lightning_tricks.data.detection.boxed import BOX, BoxedImages
from lightning_tricks.data.labelled import LabelledImages
from lightning_tricks.data.sources import read_digits
from lightning_tricks.layers.boxes import intersection

SIDE, TRIES = 96, 4


def digit_scenes() -> dict[str, BoxedImages]:
    """Return training and validation scenes, which share no handwritten digit."""
    train, val = read_digits().hold_out(0.2, seed=0)
    return {"train": _compose(train, 2048, seed=0), "val": _compose(val, 256, seed=1)}


def _compose(digits: LabelledImages, count: int, seed: int) -> BoxedImages:
    rng = np.random.RandomState(seed)
    scenes = rng.randint(0, 40, (count, SIDE, SIDE, 3), dtype=np.uint8)
    rows, owners = [], []
    for number, scene in enumerate(scenes):
        taken = torch.zeros(1, 4)
        for index in rng.randint(len(digits), size=TRIES):
            ink = Image.fromarray(digits.images[index])
            ink, zoom = ink.crop(ink.getbbox()), rng.uniform(2, 5.5)
            width, height = round(ink.width * zoom), round(ink.height * zoom)
            left, top = rng.randint(SIDE - width + 1), rng.randint(SIDE - height + 1)
            box = torch.tensor([[left, top, left + width, top + height]])
            if not intersection(taken, box).any():
                taken = torch.cat([taken, box])
                shape = np.asarray(ink.resize((width, height), Image.Resampling.BILINEAR))
                patch = scene[top : top + height, left : left + width]
                patch += (shape[..., None] * rng.uniform(0.4, 0.84, 3)).astype(np.uint8)
                rows.append((box[0].numpy(), digits.labels[index], False, False, width * height))
                owners.append(number)
    sizes = np.full((count, 2), SIDE)
    return BoxedImages.of(scenes, sizes, np.array(owners), np.array(rows, BOX), digits.classes)
