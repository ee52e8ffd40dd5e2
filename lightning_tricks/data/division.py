"""Which of the listed images each split gets, given the rule and a run's record."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np
from numpy.typing import NDArray

from lightning_tricks.data.identities import Identities
from lightning_tricks.data.listing import Listing
from lightning_tricks.data.sides import SPARE, TRAIN, VAL, Sides, SplitSettings
from lightning_tricks.data.split_names import HELD_OUT
from lightning_tricks.data.split_record import SplitRecord


@dataclass(frozen=True, eq=False)
class Part:
    """Some rows of a listed split, and the number left out because the run trained on them."""

    source: str
    rows: NDArray[np.intp]
    left_out: int = 0

    def same_images(self, other: Self) -> bool:
        return self.source == other.source and np.array_equal(self.rows, other.rows)


class Division:
    """Divides a listing. Nothing is read or hashed before a split needs it.

    Args:
        listing: The images.
        settings: The arguments in force.
        rule: Returns the sides of the listed training images under those.
        record: What the run has done so far.
        refusal: Why the training images cannot be divided, if the record does not tell their sides.
    """

    def __init__(
        self,
        listing: Listing,
        settings: SplitSettings,
        rule: Callable[[], Sides],
        record: SplitRecord | None = None,
        refusal: str | None = None,
    ) -> None:
        self.listing = listing
        self.settings = settings
        self.record = record
        self._rule = rule
        self._refusal = refusal
        self._parts: dict[str, Part] = {}

    @cached_property
    def _sides(self) -> Sides:
        """The side of each listed training image."""
        if self._refusal:
            raise ValueError(self._refusal)
        has_own_val = "val" in self.listing
        count = self.listing.count("train")
        if count and self.settings.divides(has_own_val):
            sides = self._rule()
        else:
            sides = np.full(count, TRAIN, np.int8)
        if self.record is None:
            return sides
        images = self.listing.identities("train")
        if self.record.settings == self.settings and self.settings.divides(has_own_val):
            sides = self.record.restore_sides(images, sides, has_own_val)
        # A held-out image that was copied among the training files must not start to train.
        copied = self.record.only_held_out(images) & (sides == TRAIN)
        if copied.any():
            still_held = np.concatenate([self.listing.identities(name).keys for name in HELD_OUT])
            sides[copied & np.isin(images.keys, still_held)] = SPARE
        return sides

    def part(self, name: str) -> Part:
        if name not in self._parts:
            self._parts[name] = self._choose(name)
        return self._parts[name]

    def _choose(self, name: str) -> Part:
        if name == "train":
            return Part("train", np.flatnonzero(self._sides == TRAIN))
        if name == "val" and name not in self.listing:
            part = Part("train", np.flatnonzero(self._sides == VAL))
        else:
            part = Part(name, np.arange(self.listing.count(name)))
        if self.record is None:
            return part
        if part.source == "train" and self.record.settings != self.settings:
            leaks = self.record.trained_on(self.identities(part))
        else:
            leaks = self.record.leaks(self.identities(part), name)
        return Part(part.source, part.rows[~leaks], int(leaks.sum()))

    def identities(self, part: Part) -> Identities:
        return self.listing.identities(part.source).select(part.rows)

    def record_after_training(self) -> SplitRecord:
        train = self.part("train")
        val = self.part("val")
        trained = self.identities(train)
        if self.record:
            trained = self.record.trained.joined(trained)
        spare = np.ones(self.listing.count("train"), bool)
        spare[train.rows] = False
        if val.source == "train":
            spare[val.rows] = False
        return SplitRecord(
            self.settings,
            trained=trained,
            val=self.identities(val),
            test=self.identities(self.part("test")),
            spare=self.listing.identities("train").select(spare),
        )
