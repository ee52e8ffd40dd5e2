"""Pascal VOC's XML format, and its forerunner from MIT's LabelMe."""

from typing import Any

from lightning_tricks.data.detection.annotations import (
    Box,
    ClassNumbers,
    Corners,
    Entry,
    enclosing,
    number,
    own_image_names,
    stated_size,
)
from lightning_tricks.data.detection.formats.documents import MAX_TEXT_BYTES, read_xml
from lightning_tricks.data.report import Report

ROOT_TAG = "annotation"
CORNERS = "xmin", "ymin", "xmax", "ymax"
TRUE = "1", "true", "yes"


def read_voc(path: str, content: None, classes: ClassNumbers, report: Report) -> list[Entry]:
    root = read_xml(path, MAX_TEXT_BYTES)
    entry = Entry(path, own_image_names(path, _text(root, "filename")))
    element = root
    try:
        entry.size = stated_size(_text(root, "size/height"), _text(root, "size/width"))
        for element in root.iterchildren("object"):
            if _text(element, "deleted") not in TRUE:
                label = classes.label(_required(element, "name"))
                difficult = _text(element, "difficult").lower() in TRUE
                entry.boxes.append(
                    Box(*_corners(element), label, element.sourceline, False, difficult)
                )
    except (OverflowError, ValueError) as error:
        raise ValueError(f"{entry.place(element.sourceline)}: {error}") from error
    return [entry]


def _text(element: Any, path: str) -> str:
    return element.findtext(path, "").strip()


def _required(element: Any, path: str) -> str:
    text = _text(element, path)
    if not text:
        raise ValueError(f"this object has no {path}.")
    return text


def _corners(element: Any) -> Corners:
    if element.find("bndbox") is None and (points := element.findall("polygon/pt")):
        return enclosing([number(_required(point, axis)) for axis in "xy"] for point in points)
    x1, y1, x2, y2 = (number(_required(element, f"bndbox/{key}")) for key in CORNERS)
    return x1, y1, x2, y2
