"""Checking annotations against their images."""

from dataclasses import replace
from itertools import chain
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from lightning_tricks.data.decoding import Size, exif_orientation, image_size, opened
from lightning_tricks.data.detection.annotations import Annotations, Box, Entry
from lightning_tricks.data.detection.boxed import BOX, BoxedImages
from lightning_tricks.data.remembered import UNKNOWN, remembered
from lightning_tricks.data.report import NO_IMAGE, UNREADABLE, Report
from lightning_tricks.data.verifying import decode_each

SizeMismatch = Literal["drop", "rescale", "keep"]
CONTRADICTED = "Left out, because the annotated size contradicts the image"
UNTURNED = (
    "Left out, because the annotated size is that before the image's EXIF rotation "
    "(see --data.on_size_mismatch)"
)
REMEDIES = {
    NO_IMAGE: "Name the folder of the images with --data.images.",
    UNREADABLE: "Replace or remove them.",
    CONTRADICTED: (
        "If the images were resized after annotation, set --data.on_size_mismatch rescale. If only "
        "the stated sizes are wrong, set it to keep."
    ),
    UNTURNED: (
        "If the boxes were drawn on the unrotated images, --data.on_size_mismatch rescale turns "
        "them. If they were drawn on the upright images, set it to keep."
    ),
}
#: For each EXIF orientation that swaps the axes: whether x and y are mirrored after that.
MIRRORED = {5: (False, False), 6: (True, False), 7: (True, True), 8: (False, True)}
SIDE_RANGE = 2**32
# Six decimals of a normalised coordinate are off by less than this, in pixels.
ROUNDING = 0.02


def image_sizes(files: list[str]) -> tuple[NDArray[np.int64], dict[int, str]]:
    """Return each file's upright height and width, and the error of each unreadable one by row."""
    errors: dict[str, str] = {}

    def measure(new: list[str]) -> NDArray[np.int64]:
        packed = np.full(len(new), UNKNOWN, np.int64)

        def read(row: int) -> None:
            height, width = image_size(new[row])
            packed[row] = height * SIDE_RANGE + width

        errors.update({new[row]: error for row, error in decode_each(len(new), read).items()})
        return packed

    sizes = np.stack(np.divmod(remembered("size", files, measure), SIDE_RANGE), axis=1)
    return sizes, {row: errors[file] for row, file in enumerate(files) if file in errors}


def _missed_turn(entry: Entry, size: Size) -> tuple[bool, bool] | None:
    """Return the image's `MIRRORED`, if the annotation has it lying as it is stored."""
    if entry.size is None or (entry.size[0] - entry.size[1]) * (size[0] - size[1]) >= 0:
        return None
    with opened(entry.image) as image:
        orientation = exif_orientation(image)
    return MIRRORED.get(orientation) if isinstance(orientation, int) else None


def _turned(entry: Entry, mirrored: tuple[bool, bool], normalised: bool) -> Entry:
    """Return the entry as if it had been made on the upright image."""
    assert entry.size
    size = entry.size[1], entry.size[0]
    height, width = (1, 1) if normalised else size
    boxes = []
    for box in entry.boxes:
        x1, x2 = (width - box.y2, width - box.y1) if mirrored[0] else (box.y1, box.y2)
        y1, y2 = (height - box.x2, height - box.x1) if mirrored[1] else (box.x1, box.x2)
        boxes.append(box._replace(x1=x1, y1=y1, x2=x2, y2=y2))
    return replace(entry, boxes=boxes, size=size)


def _fitted(
    entry: Entry, size: Size, normalised: bool, on_mismatch: SizeMismatch, report: Report
) -> Entry | None:
    """Return the entry to use for an image of this size, or None to leave it out."""
    if entry.size is None or entry.size == size:
        return entry
    sizes = "{1}x{0}, but {2} is {4}x{3}".format(*entry.size, entry.image, *size)
    reasons = {"drop": CONTRADICTED, "rescale": "Boxes rescaled", "keep": "Stated size ignored"}
    turn = _missed_turn(entry, size)
    if turn:
        reasons |= {"drop": UNTURNED, "rescale": "Boxes turned by the image's EXIF rotation"}
    report.add(reasons[on_mismatch], f"{entry.source} says {sizes}")
    if on_mismatch == "drop":
        return None
    return _turned(entry, turn, normalised) if turn and on_mismatch == "rescale" else entry


def checked(
    entries: list[Entry], annotations: Annotations, on_mismatch: SizeMismatch, report: Report
) -> BoxedImages:
    """Return the entries whose images fit them, with boxes clipped and empty ones dropped."""
    sizes, errors = image_sizes([entry.image for entry in entries])
    kept: dict[int, Entry] = {}
    for row, (height, width) in enumerate(sizes.tolist()):
        if row in errors:
            report.add(UNREADABLE, errors[row])
            continue
        fitted = _fitted(entries[row], (height, width), annotations.normalised, on_mismatch, report)
        if fitted:
            kept[row] = fitted
    entries = list(kept.values())
    sizes = sizes[list(kept)]
    boxes = [box for entry in entries for box in entry.boxes]
    table = np.fromiter(chain.from_iterable(boxes), float).reshape(-1, len(Box._fields))
    owners = np.repeat(np.arange(len(entries)), [len(entry.boxes) for entry in entries])

    def places(marked: np.ndarray) -> list[str]:
        return [entries[owners[row]].place(boxes[row].line) for row in np.flatnonzero(marked)]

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
