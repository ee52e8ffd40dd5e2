"""What a network expects of its images, and how that is read off a training split."""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np
from torch import Tensor

from lightning_tricks.data.decoding import (
    Size,
    UnreadableImageError,
    image_size,
    is_grey,
    read_deep,
)
from lightning_tricks.data.labelled import LabelledImages, read_class_names
from lightning_tricks.data.levels import Levels, read_levels, usual_levels
from lightning_tricks.data.limits import check_batch_pixels

MAX_DEFAULT_SIDE = 224
MEASURED_IMAGES = 512
CLIPPED = f"Mostly clipped by `levels`, of up to {MEASURED_IMAGES} images that were looked at"


@dataclass(frozen=True)
class ImageFormat:
    """All that is needed to show new images to a trained network and to name its answers."""

    classes: list[str]
    channels: int
    size: Size | None
    mean: list[float]
    std: list[float]
    levels: Levels | None = None
    multi_label: bool = False

    def __str__(self) -> str:
        size = "{1}x{0}".format(*self.size) if self.size else "as the transforms leave it"
        text = f"{size}, {'grey' if self.channels == 1 else 'colour'}"
        if self.levels:
            text += ", levels {:g} to {:g} spread from black to white".format(*self.levels)
        return text

    def to_pixels(self, images: Tensor) -> Tensor:
        """Undo the normalisation, which gives values from 0 to 1."""
        mean, std = (images.new_tensor(values)[:, None, None] for values in (self.mean, self.std))
        return images.mul(std).add_(mean)


def read_size(stored: Any) -> Size | None:
    match stored:
        case None:
            return None
        case (int(height), int(width)) if min(height, width) > 0:
            check_batch_pixels(1, (height, width))
            return height, width
    raise ValueError("The stored image size must be a positive height and width.")


def read_format(state: Mapping[str, Any]) -> dict[str, Any]:
    """Return the fields of an `ImageFormat` from a stored state, trusting nothing about it."""
    fields: dict[str, Any] = {"classes": read_class_names(state)}
    channels = state.get("channels")
    if not (isinstance(channels, int) and channels in (1, 3)):
        raise ValueError("The stored channels must be 1 or 3.")
    fields["channels"] = channels
    fields["size"] = read_size(state.get("size", "absent"))
    for name in "mean", "std":
        values = state.get(name)
        if not (isinstance(values, list | tuple) and len(values) in (1, channels)):
            raise ValueError(f"The stored {name} must have a value for each channel.")
        if not all(isinstance(value, int | float) and math.isfinite(value) for value in values):
            raise ValueError(f"The stored {name} must hold finite numbers.")
        fields[name] = list(values)
    fields["levels"] = read_levels(state.get("levels"))
    fields["multi_label"] = state.get("multi_label", False)
    if not isinstance(fields["multi_label"], bool):
        raise ValueError("The stored multi_label must be true or false.")
    return fields


def of_readable[Item, Result](
    read: Callable[[Item], Result], images: Iterable[Item]
) -> Iterator[Result]:
    """Pass over unreadable images, which loading names, unless there are no others."""
    failure = None
    found = False
    for image in images:
        try:
            result = read(image)
        except UnreadableImageError as error:
            failure = failure or error
        else:
            found = True
            yield result
    if failure and not found:
        raise UnreadableImageError(f"None of the images can be read, such as {failure}")


def measure_levels(files: Sequence[str] | np.ndarray) -> Levels | None:
    """Return the range that training files of more than eight bits use, if it needs spreading."""
    return levels_of(LabelledImages(np.asarray(files), np.zeros(len(files), np.int64), []))


def _of_each[Result](read: Callable[[Any], Result], split: LabelledImages) -> Iterator[Result]:
    return of_readable(lambda row: read(split.file(row)), range(len(split)))


def levels_of(split: LabelledImages) -> Levels | None:
    if not split.is_encoded:
        return None
    images = _of_each(read_deep, split.spread(MEASURED_IMAGES))
    return usual_levels(pixels for pixels in images if pixels is not None)


def clipped_images(split: LabelledImages, levels: Levels | None) -> list[str]:
    """Name those of a sample of deep images that lie mostly outside the levels."""
    if levels is None or not split.is_encoded:
        return []
    black, white = levels
    sample = split.spread(MEASURED_IMAGES)
    clipped = []
    for row, name in enumerate(sample.images.tolist()):
        with suppress(UnreadableImageError):
            pixels = read_deep(sample.file(row))
            if pixels is not None and np.mean((pixels < black) | (pixels > white)) > 0.5:
                span = f"{np.nanmin(pixels):g} to {np.nanmax(pixels):g}"
                clipped.append(f"{name}: {span}, and the levels are {black:g} to {white:g}")
    return clipped


def usual_channels(split: LabelledImages) -> int:
    """Return 1 if every image is grey, else 3."""
    grey = all(_of_each(is_grey, split)) if split.is_encoded else split.images.ndim == 3
    return 1 if grey else 3


def usual_size(split: LabelledImages) -> Size:
    """Return the size that the images share, or else a square of their median short side."""
    if split.is_encoded:
        sizes = list(_of_each(image_size, split.spread(32)))
    else:
        sizes = [split.images.shape[1:3]]
    if len(set(sizes)) == 1 and min(sizes[0]) <= MAX_DEFAULT_SIDE:
        return sizes[0]
    side = min(int(np.median([min(size) for size in sizes])), MAX_DEFAULT_SIDE)
    return side, side


def channel_statistics(images: Iterable[Tensor]) -> tuple[list[float], list[float]]:
    """Return each channel's mean and standard deviation over CHW images in [0, 1]."""
    moments = np.mean([[image.mean((1, 2)), image.square().mean((1, 2))] for image in images], 0)
    std = np.sqrt(np.maximum(moments[1] - moments[0] ** 2, 0))
    # A constant channel has nothing to scale.
    return moments[0].tolist(), np.where(std > 1e-3, std, 1.0).tolist()
