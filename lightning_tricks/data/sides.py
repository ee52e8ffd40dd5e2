"""The rule that gives each training image a side: it trains, validates or is spare."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from lightning_tricks.data.identities import Keys, Mask, key_of

Sides = NDArray[np.int8]
Labels = NDArray[np.int64]
Ranks = NDArray[np.float64]
VAL, SPARE, TRAIN = range(3)


@dataclass(frozen=True)
class SplitSettings:
    """The arguments of a DataModule that divide its training images."""

    val_fraction: float = 0.1
    split_seed: int = 0
    fold: tuple[int, int] | None = None
    train_fraction: float = 1.0
    subset_seed: int = 0

    @classmethod
    def of(
        cls,
        val_fraction: float,
        split_seed: int,
        fold: Sequence[int] | None = None,
        train_fraction: float = 1.0,
        subset_seed: int | None = None,
    ) -> Self:
        """Make plain values of the arguments, so that they can be stored and compared."""
        if subset_seed is None or train_fraction == 1:
            subset_seed = 0
        pair = (int(fold[0]), int(fold[1])) if fold else None
        return cls(
            float(val_fraction), int(split_seed), pair, float(train_fraction), int(subset_seed)
        )

    @classmethod
    def read(cls, values: Mapping[str, Any]) -> Self:
        """Take the settings from among stored values, and check them."""
        val_fraction = values.get("val_fraction", cls.val_fraction)
        train_fraction = values.get("train_fraction", cls.train_fraction)
        split_seed = values.get("split_seed", cls.split_seed)
        subset_seed = values.get("subset_seed")
        for fraction in val_fraction, train_fraction:
            if not (isinstance(fraction, int | float) and 0 <= fraction <= 1):
                raise ValueError("The stored val_fraction and train_fraction must be from 0 to 1.")
        if not (isinstance(split_seed, int) and isinstance(subset_seed, int | None)):
            raise ValueError("The stored split_seed and subset_seed must be integers.")
        match values.get("fold"):
            case None:
                fold = None
            case (int(index), int(count)) if 0 <= index < count < 2**31:
                fold = index, count
            case _:
                raise ValueError("The stored fold must be (i, k) with 0 ≤ i < k.")
        return cls.of(val_fraction, split_seed, fold, train_fraction, subset_seed)

    def changes_since(self, earlier: Self) -> list[str]:
        before = asdict(earlier)
        return [
            f"{name} was {before[name]} and is now {value}"
            for name, value in asdict(self).items()
            if value != before[name]
        ]

    def validates(self, has_own_val: bool) -> bool:
        """Tell whether validation images are taken from the training images."""
        return not has_own_val and (self.fold is not None or self.val_fraction > 0)

    def divides(self, has_own_val: bool) -> bool:
        """Tell whether any image is kept from training."""
        return self.validates(has_own_val) or self.fold is not None or self.train_fraction < 1


def ranks(keys: Keys, seed: int, purpose: str) -> Ranks:
    """Return a uniform number in [0, 1) for each key, which depends on nothing but the three."""
    salt = key_of(f"{purpose} {seed}".encode())
    mixed = (keys ^ np.int64(salt)).view(np.uint64)
    # SplitMix64's finaliser.
    mixed = (mixed ^ (mixed >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    mixed = (mixed ^ (mixed >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    mixed = mixed ^ (mixed >> np.uint64(31))
    return (mixed >> np.uint64(11)) / 2.0**53


def share_met_exactly(keys: Keys, share: float, seed: int) -> float:
    """Return the `val_fraction` under which just that share of these images is held out."""
    rank = np.sort(ranks(keys, seed, "split"))
    return float(rank[max(1, round(share * len(keys)))])


def sides_by_content(
    keys: Keys, labels: Labels, settings: SplitSettings, has_own_val: bool
) -> Sides:
    """Give each image the side that its key draws.

    Other images matter only in tiny sets: each class keeps a training image, and validation gets
    an image if one can be spared.
    """
    rank = ranks(keys, settings.split_seed, "split")
    validates = settings.validates(has_own_val)
    held = np.zeros(len(keys), bool)
    if settings.fold:
        index, count = settings.fold
        held = np.floor(rank * count) == index
    elif validates:
        held = rank < settings.val_fraction
    # A val_fraction of 1 asks for no training at all.
    if settings.val_fraction < 1:
        held &= ~_one_of_each_lost_class(keys, labels, ~held, preference=rank)
    if validates and not held.any():
        held = _lowest_dispensable(keys, labels, rank)

    subset_rank = ranks(keys, settings.subset_seed, "subset")
    trains = subset_rank[~held] < settings.train_fraction
    trains |= _one_of_each_lost_class(keys[~held], labels[~held], trains, -subset_rank[~held])

    sides = np.full(len(keys), VAL if validates else SPARE, np.int8)
    sides[~held] = np.where(trains, TRAIN, SPARE)
    return sides


def _one_of_each_lost_class(keys: Keys, labels: Labels, trains: Mask, preference: Ranks) -> Mask:
    """Mark the preferred image, with its copies, of each class of which none trains."""
    rescued = []
    for label in np.setdiff1d(labels, labels[trains]):
        members = np.flatnonzero(labels == label)
        rescued.append(keys[members[preference[members].argmax()]])
    return np.isin(keys, np.array(rescued, np.int64))


def _lowest_dispensable(keys: Keys, labels: Labels, rank: Ranks) -> Mask:
    """Mark the lowest-ranked image, with its copies, that is not the last of its class."""
    for row in rank.argsort():
        copies = keys == keys[row]
        if np.isin(labels[copies], labels[~copies]).all():
            return copies
    return np.zeros(len(keys), bool)
