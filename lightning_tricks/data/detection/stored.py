"""What a checkpoint keeps of a detector's data, beside its split."""

from dataclasses import dataclass
from typing import Any, Self, get_args

from lightning_tricks.data.decoding import Size
from lightning_tricks.data.detection.canvas import Resize
from lightning_tricks.data.image_format import read_size
from lightning_tricks.data.labelled import read_class_names
from lightning_tricks.data.levels import Levels, read_levels


@dataclass(frozen=True)
class Categories:
    """The names of a detector's classes, and the id under which each is reported."""

    classes: list[str]
    category_ids: list[int]


@dataclass(frozen=True)
class StoredFormat:
    """How a run named its classes and showed its images to the network.

    A run that `predates_doubts` began before doubtful datasets were refused, and must still open.
    """

    categories: Categories
    resize: Resize
    levels: Levels | None
    predates_doubts: bool
    size: Size | None

    @classmethod
    def read(cls, state: dict[str, Any]) -> Self:
        """Take it from a stored state, trusting nothing about it."""
        classes = read_class_names(state)
        ids = state.get("category_ids")
        if not (isinstance(ids, list | tuple) and len(ids) == len(classes)):
            raise ValueError("The stored category_ids must be a list with one for each class.")
        if not all(isinstance(each, int | str) for each in ids):
            raise ValueError("The stored category_ids must be integers or names.")
        resize = state.get("resize", "letterbox")
        if resize not in get_args(Resize):
            raise ValueError("The stored resize must be letterbox or stretch.")
        levels = read_levels(state.get("levels"))
        predates_doubts = state.get("predates_doubts", "resize" not in state) is True
        size = read_size(state.get("size"))
        return cls(Categories(classes, list(ids)), resize, levels, predates_doubts, size)
