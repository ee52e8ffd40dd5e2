"""The JSON file that LabelMe, and AnyLabeling after it, save for each image."""

import math
from collections.abc import Hashable
from typing import Any

from lightning_tricks.data.detection.annotations import (
    NO_BOX,
    Box,
    ClassNumbers,
    Corners,
    Entry,
    blaming,
    enclosing,
    own_image_names,
    stated_size,
    turned_ellipse,
)
from lightning_tricks.data.report import Report

WITHOUT_AREA = "point", "points", "line", "linestrip"
IGNORED_LABEL = "__ignore__"


def is_labelme(content: Any) -> bool:
    return isinstance(content, dict) and {"shapes", "imagePath"} <= content.keys()


def read_labelme(path: str, content: Any, classes: ClassNumbers, report: Report) -> list[Entry]:
    with blaming(path):
        entry = Entry(path, own_image_names(path, content["imagePath"] or ""), items="shapes")
        entry.size = stated_size(content.get("imageHeight"), content.get("imageWidth"))
        shapes = list(content["shapes"])
    objects: dict[Hashable, Box] = {}
    for index, shape in enumerate(shapes):
        with blaming(entry.place(index)):
            kind = shape.get("shape_type") or "polygon"
            if kind in WITHOUT_AREA or shape["label"] in (None, "", IGNORED_LABEL):
                report.add(NO_BOX, entry.place(index))
                continue
            corners = _corners(kind, shape["points"])
            label = classes.label(shape["label"])
            # Outlines of one class and group are the visible parts of one object.
            is_part = kind != "rectangle" and shape.get("group_id") is not None
            key = (label, shape["group_id"]) if is_part else index
            if key in objects:
                corners = enclosing([corners[:2], corners[2:], objects[key][:2], objects[key][2:4]])
            objects[key] = Box(*corners, label, index)
    entry.boxes = list(objects.values())
    return [entry]


def _corners(kind: str, points: Any) -> Corners:
    if kind != "circle":
        return enclosing(points)
    centre, on_rim = points
    radius = math.dist(centre, on_rim)
    return turned_ellipse(centre, (radius, radius))
