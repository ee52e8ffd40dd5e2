"""Choosing a canvas on which a dataset's objects are large enough to find, and no larger."""

import math

import numpy as np

from lightning_tricks.data.detection.batches import STRIDE
from lightning_tricks.data.detection.boxed import BoxedImages

SIDES = 224, 480
#: All but this share of the objects get at least `OBJECT_PIXELS` across.
SMALL_SHARE = 0.05
OBJECT_PIXELS = 30


def side_for(split: BoxedImages) -> int:
    """Return the side of a square canvas for some training images.

    On a larger one, big objects outgrow what a unit sees, and each step takes longer.
    """
    smallest, largest = SIDES
    rows, owners = split.own_boxes()
    areas = (rows["boxes"][:, 2:] - rows["boxes"][:, :2]).prod(1)
    shares = (np.sqrt(areas) / split.sizes.max(1)[owners])[~rows["iscrowd"]]
    if not len(shares):
        return largest
    wanted = min(OBJECT_PIXELS / np.quantile(shares, SMALL_SHARE), largest)
    return max(smallest, math.ceil(wanted / STRIDE) * STRIDE)
