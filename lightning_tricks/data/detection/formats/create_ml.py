"""Apple's Create ML format, which Roboflow and labelImg write: centres and sides in pixels."""

from typing import Any

from lightning_tricks.data.detection.annotations import Box, ClassNumbers, Entry, blaming
from lightning_tricks.data.report import Report


def is_create_ml(content: Any) -> bool:
    first = content[0] if isinstance(content, list) and content else None
    return isinstance(first, dict) and {"image", "annotations"} <= first.keys()


def read_create_ml(path: str, content: Any, classes: ClassNumbers, report: Report) -> list[Entry]:
    entries = []
    for number, image in enumerate(content):
        with blaming(f"{path}: image {number}"):
            entry = Entry(path, (str(image["image"]),), items="annotations")
            items = list(image["annotations"])
        for index, item in enumerate(items):
            with blaming(entry.place(index)):
                keys = "x", "y", "width", "height"
                x, y, width, height = (float(item["coordinates"][key]) for key in keys)
                corners = x - width / 2, y - height / 2, x + width / 2, y + height / 2
                entry.boxes.append(Box(*corners, classes.label(item["label"]), index))
        entries.append(entry)
    return entries
