"""CVAT's own XML format, for images and for video."""

from collections.abc import Iterator
from typing import Any

from lightning_tricks.data.detection.annotations import (
    NO_BOX,
    Box,
    ClassNumbers,
    Corners,
    Entry,
    blaming,
    enclosing,
    stated_size,
    turned_box,
    turned_ellipse,
)
from lightning_tricks.data.report import Report
from lightning_tricks.data.split_names import split_of

ROOT_TAG = "annotations"


def is_cvat(root: Any) -> bool:
    return any(root.find(part) is not None for part in ("meta", "image[@name]", "track[@label]"))


def read_cvat(path: str, root: Any, classes: ClassNumbers, report: Report) -> list[Entry]:
    entries: dict[str, Entry] = {}
    for holder, name, shapes in _shapes_by_image(path, root):
        subset = holder.get("subset") or root.findtext("meta/*/subset") or "default"
        key = f"{subset}/{name}"
        if key not in entries:
            with blaming(f"{path}:{holder.sourceline}: this image"):
                size = stated_size(holder.get("height"), holder.get("width"))
            entries[key] = Entry(path, (key,), size=size, split=split_of(subset))
        for shape in shapes:
            place = entries[key].place(shape.sourceline)
            with blaming(f"{place}: this {shape.tag}"):
                corners = _corners(shape)
                if corners is None:
                    report.add(NO_BOX, place)
                    continue
                label = classes.label(shape.get("label") or holder.attrib["label"])
            entries[key].boxes.append(Box(*corners, label, shape.sourceline))
    return list(entries.values())


def _shapes_by_image(path: str, root: Any) -> Iterator[tuple[Any, str, list[Any]]]:
    """Yield an `image` or `track` element, the name of an image, and shapes on that image."""
    for image in root.iterchildren("image"):
        with blaming(f"{path}:{image.sourceline}: this image"):
            name = image.attrib["name"]
        yield image, name, [shape for shape in image if shape.tag != "tag"]
    for track in root.iterchildren("track"):
        for shape in track:
            with blaming(f"{path}:{shape.sourceline}: this {shape.tag}"):
                name = f"frame_{int(shape.attrib['frame']):06}"
            if shape.get("outside") != "1":
                yield track, name, [shape]


def _corners(shape: Any) -> Corners | None:
    def numbers(*keys: str) -> list[float]:
        return [float(shape.attrib[key]) for key in keys]

    degrees = float(shape.get("rotation", 0))
    if shape.tag == "box":
        x1, y1, x2, y2 = numbers("xtl", "ytl", "xbr", "ybr")
        return turned_box((x1, y1, x2, y2), degrees, ((x1 + x2) / 2, (y1 + y2) / 2))
    if shape.tag == "ellipse":
        return turned_ellipse(numbers("cx", "cy"), numbers("rx", "ry"), degrees)
    if shape.tag == "polygon":
        return enclosing(point.split(",") for point in shape.attrib["points"].split(";"))
    if shape.tag == "mask":
        left, top, width, height = numbers("left", "top", "width", "height")
        return left, top, left + width, top + height
    return None
