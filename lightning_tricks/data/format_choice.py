"""Completing the format that a caller chose, from the training images."""

from typing import Any

from lightning_tricks.data.batches import ImageReader
from lightning_tricks.data.decoding import Size
from lightning_tricks.data.image_format import (
    MEASURED_IMAGES,
    ImageFormat,
    channel_statistics,
    levels_of,
    of_readable,
    usual_channels,
    usual_size,
)
from lightning_tricks.data.labelled import LabelledImages
from lightning_tricks.data.levels import Levels
from lightning_tricks.data.limits import check_batch_pixels


def measure(
    train: LabelledImages,
    batch_size: int,
    channels: int,
    size: Size | None,
    levels: Levels | None = None,
) -> dict[str, list[float]]:
    """Return the `mean` and `std` of a sample of the images."""
    check_batch_pixels(min(batch_size, len(train)), size)
    # Images of their original sizes are measured as thumbnails.
    sample = ImageReader(train.spread(MEASURED_IMAGES), channels, size or (64, 64), levels)
    images = of_readable(sample.__getitem__, range(len(sample)))
    mean, std = channel_statistics(image / 255 for image in images)
    return {"mean": mean, "std": std}


def completed(chosen: dict[str, Any], train: LabelledImages, batch_size: int) -> dict[str, Any]:
    """Read off the training images whatever the caller did not choose."""
    known: dict[str, Any] = chosen | {"classes": list(train.classes)}
    known["channels"] = known.get("channels") or usual_channels(train)
    known["size"] = known["size"] if "size" in known else usual_size(train)
    known["levels"] = known.get("levels") or levels_of(train)
    if train.store and train.store.normalisation:
        known = dict(zip(("mean", "std"), train.store.normalisation, strict=True)) | known
    if "mean" in known and "std" in known:
        return known
    return measure(train, batch_size, known["channels"], known["size"], known["levels"]) | known


def checked_format(known: dict[str, Any]) -> ImageFormat:
    """Return the format of these fields. A single mean or std serves all channels."""
    channels = known["channels"]
    if {len(known["mean"]), len(known["std"])} - {1, channels} or 0 in known["std"]:
        raise ValueError(
            f"mean and std need a value for each of the {channels} channel(s), and "
            f"no std may be 0, but they are {known['mean']} and {known['std']}."
        )
    statistics = {key: list(known[key]) * (channels // len(known[key])) for key in ("mean", "std")}
    return ImageFormat(**known | statistics)
