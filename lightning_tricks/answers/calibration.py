"""What validation has fitted to one set of weights, and what holds without it."""

from dataclasses import dataclass, fields
from typing import Any

from lightning_tricks.core.limits import TEMPERATURES
from lightning_tricks.core.notices import tell
from lightning_tricks.layers.detections import SHOWN_SCORE

#: The probability from which one of several labels is given, unless another was fitted.
LIKELY = 0.5


@dataclass(frozen=True)
class Calibration:
    """The values with which a model answers.

    Attributes:
        temperature: A classifier's logits are divided by it before the softmax.
        threshold: The lowest score of a box, or the lowest probability of one of several labels.
        images: How many validation images it was fitted on; 0 for a default.
    """

    temperature: float = 1.0
    threshold: float | None = None
    images: int = 0

    @classmethod
    def read(cls, stored: Any, default: "Calibration") -> "Calibration":
        """Check what a file holds, for a model with this default."""
        if not (isinstance(stored, dict) and all(each.name in stored for each in fields(cls))):
            raise ValueError("The stored calibration needs a temperature, a threshold and images.")
        temperature = stored["temperature"]
        threshold = stored["threshold"]
        images = stored["images"]
        _require_number("temperature", temperature, *TEMPERATURES)
        _require_number("count of images", images, 0, 2**53)
        if default.threshold is None:
            return cls(temperature=float(temperature), images=int(images))
        _require_number("threshold", threshold, 0, 1)
        return cls(threshold=float(threshold), images=int(images))

    def __str__(self) -> str:
        if self.threshold is None:
            return f"a temperature of {self.temperature:.3g}"
        return f"a threshold of {self.threshold:g}"


FOR_ONE_LABEL = Calibration()
FOR_SEVERAL_LABELS = Calibration(threshold=LIKELY)
FOR_BOXES = Calibration(threshold=SHOWN_SCORE)


def _require_number(name: str, value: Any, low: float, high: float) -> None:
    if type(value) not in (int, float) or not low <= value <= high:
        raise ValueError(
            f"The stored {name} must be a number from {low:g} to {high:g}, not {value!r:.40}."
        )


def origin(calibration: Calibration) -> str:
    """Say what the value is, and where it comes from."""
    if calibration.images:
        images = f"{calibration.images:,} validation images"
        return f"These weights have {calibration}, fitted on {images}."
    return f"Nothing was fitted to these weights on validation data, so they get {calibration}."


def in_use(model: Any, min_score: float | None = None) -> Calibration:
    """Return what a model answers with, and say so if it is only a default.

    Args:
        model: It has `fitted_calibration()` and `default_calibration`.
        min_score: The user's own threshold, which wins.
    """
    default = model.default_calibration
    if min_score is not None:
        if default.threshold is None:
            raise ValueError("min_score is for boxes, or for several labels an image.")
        if not 0 <= min_score <= 1:
            raise ValueError(f"min_score must be from 0 to 1, not {min_score}")
        return Calibration(threshold=min_score)
    fitted = model.fitted_calibration()
    if fitted is None:
        tell(f"{origin(default)} For a run, `export --calibrate` fits one.")
    return fitted or default
