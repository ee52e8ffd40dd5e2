"""Labelled images before decoding, whatever their source."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray
from typing_extensions import Self


def read_class_names(state: Mapping[str, Any]) -> list[str]:
    """Return the class names of a stored state, trusting nothing about it."""
    names = state.get("classes") if isinstance(state, Mapping) else None
    if not (isinstance(names, list | tuple) and all(isinstance(name, str) for name in names)):
        raise ValueError("The stored classes must be a list of names.")
    return list(names)


def label_mapping(old: Sequence[str], new: Sequence[str]) -> NDArray[np.int64]:
    """Return the position of each of some class names among others."""
    position = {name: index for index, name in enumerate(new)}
    if unknown := [name for name in old if name not in position]:
        raise ValueError(
            f"The training split has no class {', '.join(map(repr, unknown))}. "
            "Add training images of it, or take it out of the other splits."
        )
    return np.array([position[name] for name in old], dtype=np.int64)


@dataclass(frozen=True)
class LabelledImages:
    """Images with their labels, which are indices into `classes`.

    `images` is either a vector of paths or uint8 pixels, shaped NHW or NHWC.
    """

    images: NDArray
    labels: NDArray[np.int64]
    classes: Sequence[str]

    def __len__(self) -> int:
        return len(self.labels)

    @property
    def on_disk(self) -> bool:
        return self.images.ndim == 1

    def select(self, indices: NDArray) -> Self:
        return replace(self, images=self.images[indices], labels=self.labels[indices])

    def spread(self, count: int) -> Self:
        """Return at most `count` images, evenly spaced."""
        return self.select(np.linspace(0, len(self) - 1, min(count, len(self))).astype(int))

    def relabel(self, classes: Sequence[str]) -> Self:
        """Number the labels by their names' positions in `classes`."""
        mapping = label_mapping(self.classes, classes)
        return replace(self, labels=mapping[self.labels], classes=classes)

    def _shuffled_by_class(self, seed: int) -> NDArray:
        # Unlike Generator, RandomState promises the same stream in every NumPy release.
        order = np.random.RandomState(seed).permutation(len(self))
        return order[np.argsort(self.labels[order], kind="stable")]

    def fold(self, index: int, count: int, seed: int) -> tuple[Self, Self]:
        """Split off one of `count` parts, among which each class is dealt evenly."""
        held = self._shuffled_by_class(seed).argsort() % count == index
        return self.select(~held), self.select(held)

    def hold_out(self, fraction: float, seed: int) -> tuple[Self, Self]:
        """Split off `fraction` of each class: at least one image, but never its last."""
        order = self._shuffled_by_class(seed)
        held = np.zeros(len(self), dtype=bool)
        for members in np.split(order, np.cumsum(np.bincount(self.labels))[:-1]):
            held[members[: min(max(1, round(fraction * len(members))), len(members) - 1)]] = True
        return self.select(~held), self.select(held)


Splits = dict[str, LabelledImages]
