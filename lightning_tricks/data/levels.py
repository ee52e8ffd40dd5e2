"""Images of more than eight bits: which of their values become black and white."""

import math
from collections.abc import Iterable
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

Levels = tuple[float, float]  # black, white

#: The share of an image's pixels, at each end, that may be dead or hot.
OUTLIERS = 0.001


def deep_pixels(image: Image.Image) -> NDArray | None:
    """Return the values of an image of more than eight bits, or None for any other."""
    return np.asarray(image) if image.mode.startswith("I") or image.mode == "F" else None


def _full_white(pixels: NDArray) -> int:
    return 1 if pixels.dtype.kind == "f" else 65535


def to_bytes(pixels: NDArray, levels: Levels | None) -> NDArray[np.uint8]:
    """Spread `levels`, or else the whole range of the type, over eight bits."""
    black, white = levels or (0, _full_white(pixels))
    if pixels.dtype.kind == "f":
        pixels = np.nan_to_num(pixels, nan=black, posinf=white, neginf=black)
    if levels is None and not (pixels.min() >= black and pixels.max() <= white):
        raise ValueError(f"its values lie outside 0 to {white}; rescale it")
    scaled = (pixels - float(black)) * (255 / (white - black))
    return scaled.clip(0, 255).round().astype(np.uint8)


def usual_levels(images: Iterable[NDArray]) -> Levels | None:
    """Return the range of some deep images, or None if the whole range of their type suits them."""
    rows = []
    for pixels in images:
        values = pixels[np.isfinite(pixels)]
        if values.size:
            ends = np.quantile(values, [0, OUTLIERS, 1 - OUTLIERS, 1], method="nearest")
            rows.append([*ends, _full_white(pixels)])
    if not rows:
        return None
    lowest, low = np.min(rows, axis=0)[:2].tolist()
    high, highest, full = np.max(rows, axis=0)[2:].tolist()
    if lowest >= 0 and highest <= full and high - low > full / 2:
        return None
    if high > low and highest - lowest > 2 * (high - low):
        return float(low), float(high)
    return float(lowest), float(highest if highest > lowest else lowest + 1)


def read_levels(stored: Any) -> Levels | None:
    """Check a stored or typed pair of levels."""
    match stored:
        case None:
            return None
        case (int() | float() as black, int() | float() as white):
            if black < white and math.isfinite(white - black):
                return float(black), float(white)
    raise ValueError(f"levels must be the values of black and of white, in that order: {stored!r}")
