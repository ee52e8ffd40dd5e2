"""Label Studio's JSON and JSON-MIN exports, whose coordinates are percentages."""

from typing import Any

from lightning_tricks.data.detection.annotations import (
    NO_BOX,
    Box,
    ClassNumbers,
    Corners,
    Entry,
    blaming,
    enclosing,
    turned_box,
    turned_ellipse,
)
from lightning_tricks.data.folders import IMAGE_SUFFIXES
from lightning_tricks.data.pairing import parts
from lightning_tricks.data.report import Report

LABEL_KEYS = "rectanglelabels", "polygonlabels", "ellipselabels", "labels"
OTHER_LABEL_KEYS = "brushlabels", "keypointlabels"
NOT_DONE = "Left out, because nobody has annotated it"
SEVERAL = "Annotated several times, so the ground truth or else the last is used"

Region = dict[str, Any]


def _tasks(content: Any) -> list[Any]:
    """A storage holds a file for each task, and an export a list of them."""
    return content if isinstance(content, list) else [content]


def _is_whole(task: dict[str, Any]) -> bool:
    return isinstance(task.get("data"), dict) and isinstance(task.get("annotations"), list)


def is_label_studio(content: Any) -> bool:
    tasks = [task for task in _tasks(content) if isinstance(task, dict)]
    return any(
        _image_name(task["data"])
        if _is_whole(task)
        else "annotation_id" in task and _image_name(task)
        for task in tasks
    )


def _image_name(data: dict[str, Any]) -> str | None:
    """The labelling template decides under which key the image stands."""
    if isinstance(data.get("image"), str):
        return data["image"]
    texts = [value for value in data.values() if isinstance(value, str)]
    return next((text for text in texts if parts(text)[-1].endswith(IMAGE_SUFFIXES)), None)


def read_label_studio(
    path: str, content: Any, classes: ClassNumbers, report: Report
) -> list[Entry]:
    entries: dict[Any, Entry] = {}
    for number, task in enumerate(_tasks(content)):
        place = f"{path}: task {number}"
        with blaming(place):
            name = _image_name(task["data"] if _is_whole(task) else task)
            if name is None:
                raise ValueError("it names no image file.")
            versions = _versions(task) if _is_whole(task) else _flat_versions(task)
            if not versions:
                report.add(NOT_DONE, f"{path}: {name}")
                continue
            # JSON-MIN repeats a task for each of its annotations.
            key = task.get("id", number), name
            if len(versions) > 1 or key in entries:
                report.add(SEVERAL, f"{path}: {name}")
            entries[key] = Entry(path, (name,), items="result")
        _add_boxes(entries[key], versions[-1], classes, report)
    return list(entries.values())


def _versions(task: dict[str, Any]) -> list[list[Region]]:
    """Return the regions of each finished annotation, the one to use last."""
    done = [each for each in task["annotations"] if not each.get("was_cancelled")]
    done.sort(key=lambda each: (bool(each.get("ground_truth")), each.get("updated_at") or ""))
    return [[item | item.get("value", {}) for item in each["result"]] for each in done]


def _flat_versions(task: dict[str, Any]) -> list[list[Region]]:
    if not task.get("annotation_id") or task.get("was_cancelled"):
        return []
    lists = [value for value in task.values() if isinstance(value, list)]
    return [[item for items in lists for item in items if isinstance(item, dict)]]


def _add_boxes(entry: Entry, regions: list[Region], classes: ClassNumbers, report: Report) -> None:
    for index, region in enumerate(regions):
        with blaming(entry.place(index)):
            # Texts and choices about a region repeat its shape, without a label.
            keys = [key for key in LABEL_KEYS + OTHER_LABEL_KEYS if key in region]
            if not keys:
                continue
            corners = _corners(region)
            if corners is None or not region[keys[0]]:
                report.add(NO_BOX, entry.place(index))
                continue
            for name in region[keys[0]]:
                entry.boxes.append(Box(*corners, classes.label(name), index))


def _corners(region: Region) -> Corners | None:
    """Return a region's box in shares of the image."""
    degrees = float(region.get("rotation") or 0)
    # A turn keeps lengths in pixels, not in percent.
    aspect = region["original_width"] / region["original_height"] if degrees else 1
    if "points" in region:
        corners = enclosing((x * aspect, y) for x, y in region["points"])
    elif "radiusX" in region:
        radii = region["radiusX"] * aspect, region["radiusY"]
        corners = turned_ellipse((region["x"] * aspect, region["y"]), radii, degrees)
    elif "height" in region:
        left = region["x"] * aspect
        top = region["y"]
        upright = left, top, left + region["width"] * aspect, top + region["height"]
        corners = turned_box(upright, degrees, (left, top))
    else:
        return None
    x1, y1, x2, y2 = (value / 100 for value in corners)
    return x1 / aspect, y1, x2 / aspect, y2
