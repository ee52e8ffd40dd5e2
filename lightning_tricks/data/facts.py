"""What a DataModule tells the checks of `doctor` about itself."""

from dataclasses import dataclass

from numpy.typing import NDArray
from torch import Tensor


@dataclass(frozen=True)
class SplitFacts:
    """One split's images.

    Attributes:
        names: What to call each image in a message.
        keys: A hash of each one's content.
        decoded: The images as CHW tensors, if they are in memory.
    """

    names: list[str]
    keys: NDArray
    decoded: Tensor | list[Tensor] | None


@dataclass(frozen=True)
class DataFacts:
    """A dataset.

    Attributes:
        splits: `train`, and `val` and `test` where there are any.
        class_names: The classes.
        class_counts: The number of training examples of each.
        balance_remedy: What to do if those differ much.
        annotation_notes: What was clipped, dropped or assumed in reading it.
    """

    splits: dict[str, SplitFacts]
    class_names: list[str]
    class_counts: list[int]
    balance_remedy: str
    annotation_notes: str = ""
