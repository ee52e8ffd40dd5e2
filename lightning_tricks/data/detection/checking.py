"""Checking annotations against their images."""

from dataclasses import replace
from itertools import chain
from typing import Literal

import numpy as np

from lightning_tricks.core.progress import progress
from lightning_tricks.data.decoding import Size, UnreadableImageError, image_size
from lightning_tricks.data.detection.annotations import Annotations, Box, Entry, Report
from lightning_tricks.data.detection.boxed import BOX, BoxedImages
from lightning_tricks.data.detection.layout import NO_IMAGE

SizeMismatch = Literal["drop", "rescale", "keep"]
UNREADABLE = "Left out, because the image cannot be read"
CONTRADICTED = "Left out, because the annotated size contradicts the image"
REMEDIES = {
    NO_IMAGE: "Name the folder of the images with `images`.",
    UNREADABLE: "Replace or remove them.",
    CONTRADICTED: (
        "If the images were resized after annotation, set on_size_mismatch to rescale. If only the "
        "stated sizes are wrong, set it to keep. If the sides are swapped, the boxes were drawn "
        "without the images' EXIF rotation: remove that tag."
    ),
}
# More losses of one kind than both of these are a fault of the whole dataset, not of some files.
TOLERATED_IMAGES, TOLERATED_SHARE = 5, 0.05
# Six decimals of a normalised coordinate are off by less than this, in pixels.
ROUNDING = 0.02


def refuse_heavy_losses(report: Report, kept: int) -> None:
    for reason, remedy in REMEDIES.items():
        lost = report.places.get(reason, [])
        if lost and (not kept or len(lost) > max(TOLERATED_IMAGES, TOLERATED_SHARE * kept)):
            shown = "\n  ".join(lost[:5])
            raise ValueError(
                f"{len(lost):,} image(s) would be {reason.lower()}:\n  {shown}\n{remedy}"
            )


def _true_size(entry: Entry, on_mismatch: SizeMismatch, report: Report) -> Size | None:
    try:
        size = image_size(entry.image)
    except UnreadableImageError as error:
        report.add(UNREADABLE, str(error))
        return None
    if entry.size is None or entry.size == size:
        return size
    sizes = "{1}x{0}, but {2} is {4}x{3}".format(*entry.size, entry.image, *size)
    reasons = {"drop": CONTRADICTED, "rescale": "Boxes rescaled", "keep": "Stated size ignored"}
    report.add(reasons[on_mismatch], f"{entry.source} says {sizes}")
    return None if on_mismatch == "drop" else size


def checked(
    entries: list[Entry], annotations: Annotations, on_mismatch: SizeMismatch, report: Report
) -> BoxedImages:
    """Return the entries whose images fit them, with boxes clipped and empty ones dropped."""
    found = [_true_size(entry, on_mismatch, report) for entry in progress(entries, "Checking")]
    entries = [entry for entry, size in zip(entries, found, strict=True) if size]
    sizes = np.array(list(filter(None, found)), np.int64).reshape(-1, 2)
    boxes = [box for entry in entries for box in entry.boxes]
    table = np.fromiter(chain.from_iterable(boxes), float).reshape(-1, len(Box._fields))
    owners = np.repeat(np.arange(len(entries)), [len(entry.boxes) for entry in entries])

    def places(marked: np.ndarray) -> list[str]:
        return [entries[owners[row]].place(boxes[row]) for row in np.flatnonzero(marked)]

    corners, limits = table[:, :4], sizes[owners][:, [1, 0, 1, 0]]
    if broken := places(~np.isfinite(corners).all(1)):
        raise ValueError(f"{broken[0]}: a coordinate is not a finite number.")
    if annotations.normalised:
        corners *= limits
    elif len(corners) and corners.max() <= 1.5 and (corners % 1).any():
        raise ValueError(f"{places(corners[:, 0] < 2)[0]}: boxes must be in pixels, not in shares.")
    elif on_mismatch == "rescale":
        stated = np.array([entry.size or size for entry, size in zip(entries, sizes, strict=True)])
        scale = limits / stated.reshape(-1, 2)[owners][:, [1, 0, 1, 0]]
        corners *= scale
        table[:, 8] *= scale[:, 0] * scale[:, 1]

    rows = np.zeros(len(boxes), BOX)
    rows["boxes"], rows["labels"] = corners.clip(0, limits), table[:, 4]
    sides = rows["boxes"][:, 2:] - rows["boxes"][:, :2]
    rows["iscrowd"], rows["difficult"] = table[:, 6], table[:, 7]
    rows["area"] = np.where(table[:, 8] > 0, table[:, 8], sides.prod(1))
    empty, moved = (sides <= 0).any(1), (abs(rows["boxes"] - corners) > ROUNDING).any(1)
    for place in places(moved & ~empty):
        report.add("Boxes clipped to the image", place)
    for place in places(empty):
        report.add("Boxes dropped, because they have no area within the image", place)
    images = np.array([entry.image for entry in entries], str)
    result = BoxedImages.of(images, sizes, owners[~empty], rows[~empty], annotations.classes)
    return replace(result, ids=np.array([entry.id for entry in entries], object))
