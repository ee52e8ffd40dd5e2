"""Labelled images before decoding, whatever their source."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from lightning_tricks.data.decoding import Held
from lightning_tricks.data.identities import Identities, identify, key_of

UNLABELLED = "image"
# Open Images has 20,000 classes, and ImageNet-21k's 14 million images one label each.
MAX_MARKS = 4_000_000_000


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


class ImageStore:
    """Images that an object holds. Each is called `<split>[<row>]`.

    Attributes:
        keys: A hash of each row's content.
        is_random: Whether a row gives other pixels each time.
        normalisation: The mean and deviation that the object applies, and that are undone.
    """

    keys: NDArray[np.int64]
    is_random = False
    normalisation: tuple[list[float], list[float]] | None = None

    def held(self, name: str, row: int) -> Held:
        raise NotImplementedError


def _row_in(name: str) -> int:
    return int(name.rpartition("[")[2][:-1])


def _no_marks(images: int, classes: int) -> NDArray[np.uint8]:
    if images * classes > MAX_MARKS:
        raise ValueError(
            f"{images:,} images with several labels of {classes:,} classes are past the limit of "
            f"{MAX_MARKS:,} images times classes."
        )
    return np.zeros((images, classes), np.uint8)


@dataclass(frozen=True)
class LabelledImages:
    """Images with their labels, which are indices into `classes`.

    `images` is a vector of paths, or of names in `store`, or uint8 pixels shaped NHW or NHWC.
    Where an image may have several labels, `labels` has a row of 0 or 1 for each class.
    """

    images: NDArray
    labels: NDArray
    classes: Sequence[str]
    store: ImageStore | None = None

    @classmethod
    def named(
        cls,
        images: NDArray,
        labels: Sequence[Sequence[str]],
        classes: Sequence[str],
        multi_label: bool = False,
    ) -> Self:
        """Take the names of each image's classes."""
        position = {name: index for index, name in enumerate(classes)}
        if not multi_label:
            return cls(images, np.array([position[name] for (name,) in labels], np.int64), classes)
        marks = _no_marks(len(labels), len(classes))
        for row, names in enumerate(labels):
            marks[row, [position[name] for name in names]] = 1
        return cls(images, marks, classes)

    def __len__(self) -> int:
        return len(self.labels)

    @property
    def is_encoded(self) -> bool:
        return self.images.ndim == 1

    @property
    def multi_label(self) -> bool:
        return self.labels.ndim == 2

    def file(self, row: int) -> str | Held:
        """Return what an encoded image is decoded from."""
        name = str(self.images[row])
        return self.store.held(name, _row_in(name)) if self.store else name

    def identities(self) -> Identities:
        if self.store is None:
            return identify(self.images)
        names = self.images.tolist()
        # Like a file's path, its place in a dataset of this length outlasts a change of pixels.
        places = [key_of(f"{name} of {len(self.store.keys)}".encode()) for name in names]
        return Identities(self.store.keys[list(map(_row_in, names))], np.array(places, np.int64))

    def select(self, indices: NDArray) -> Self:
        return replace(self, images=self.images[indices], labels=self.labels[indices])

    def spread(self, count: int) -> Self:
        """Return at most `count` images, evenly spaced."""
        return self.select(np.linspace(0, len(self) - 1, min(count, len(self))).astype(int))

    def relabel(self, classes: Sequence[str], multi_label: bool = False) -> Self:
        """Number the labels by their names' positions in `classes`."""
        if list(classes) == list(self.classes) and multi_label == self.multi_label:
            return self
        if self.multi_label:
            rows, labels = np.nonzero(self.labels)
        else:
            rows = np.arange(len(self))
            labels = self.labels
        used, labels = np.unique(labels, return_inverse=True)
        labels = label_mapping([self.classes[label] for label in used], classes)[labels]
        if multi_label:
            marks = _no_marks(len(self), len(classes))
            marks[rows, labels] = 1
            return replace(self, labels=marks, classes=classes)
        if not np.array_equal(rows, np.arange(len(self))):
            raise ValueError(
                "Some of these images have several labels or none, but the training images have "
                "one each. Train with `multi_label` set to true."
            )
        return replace(self, labels=labels, classes=classes)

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
