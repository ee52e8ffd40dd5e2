"""Sides drawn from the images' order, which hold only while no image comes or goes.

The built-in datasets are divided so, and so was every dataset in checkpoints of format 1.
"""

import numpy as np

from lightning_tricks.data.labelled import LabelledImages
from lightning_tricks.data.sides import SPARE, TRAIN, VAL, Sides, SplitSettings


def stratified_sides(images: LabelledImages, settings: SplitSettings, has_own_val: bool) -> Sides:
    """Divide each class in the same proportions."""
    sides = np.full(len(images), SPARE, np.int8)
    rows = LabelledImages(np.arange(len(images)), images.labels, images.classes)
    if settings.fold:
        rows, held = rows.fold(*settings.fold, settings.split_seed)
        sides[held.images] = SPARE if has_own_val else VAL
    elif settings.validates(has_own_val):
        rows, held = rows.hold_out(settings.val_fraction, settings.split_seed)
        sides[held.images] = VAL
    if settings.train_fraction < 1:
        rows, _ = rows.hold_out(1 - settings.train_fraction, settings.subset_seed)
    sides[rows.images] = TRAIN
    return sides


def shuffled_sides(count: int, settings: SplitSettings, has_own_val: bool) -> Sides:
    """Hold out `val_fraction` of the images: at least one and, short of 1, never the last."""
    sides = np.full(count, TRAIN, np.int8)
    if settings.validates(has_own_val):
        most = count - 1 if settings.val_fraction < 1 else count
        held = min(max(1, round(settings.val_fraction * count)), most)
        sides[np.random.RandomState(settings.split_seed).permutation(count) < held] = VAL
    return sides
