"""What a `Predictor` answers for one image."""

from dataclasses import dataclass

from torch import Tensor


@dataclass(frozen=True)
class Classification:
    """A classifier's answer.

    Attributes:
        label: The likeliest class.
        labels: That class or, where an image may have several, all that are likely.
        probabilities: Each class's probability by its name, likeliest first.
        source: The file, or None for an image in memory.
        frame: Its number from 0, if the image is from a video.
    """

    label: str
    labels: list[str]
    probabilities: dict[str, float]
    source: str | None
    frame: int | None


@dataclass(frozen=True)
class Detections:
    """A detector's answer, best first.

    Attributes:
        boxes: Rows of left, top, right and bottom, in the pixels of the upright image.
        scores: Each box's confidence, from 0 to 1.
        labels: Each box's class, by its name.
        source: The file, or None for an image in memory.
        frame: Its number from 0, if the image is from a video.
    """

    boxes: Tensor
    scores: Tensor
    labels: list[str]
    source: str | None
    frame: int | None
