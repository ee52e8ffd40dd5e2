"""COCO's JSON format."""

import gc
import json
import math
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from lightning_tricks.data.detection.annotations import (
    MAX_CLASSES,
    MAX_JSON_BYTES,
    Annotations,
    Box,
    Entry,
    check_size,
    clean_name,
    stated_size,
)
from lightning_tricks.storage.files import read_text


@contextmanager
def paused_collector() -> Iterator[None]:
    """Spare the garbage collector from walking millions of new objects, none of them garbage."""
    enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if enabled:
            gc.enable()


def _without_outlines(item: dict[str, Any]) -> dict[str, Any]:
    # They are most of the file. Dropped while parsing, they never all exist at once.
    item.pop("segmentation", None)
    item.pop("keypoints", None)
    return item


def parse_coco(path: str) -> dict[str, Any] | None:
    """Return a file's content, or None if it is some other JSON."""
    text = read_text(check_size(path, MAX_JSON_BYTES))
    if '"images"' not in text and '"annotations"' not in text:
        return None
    try:
        content = json.loads(text, object_hook=_without_outlines)
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{path} is not whole JSON: {error}") from error
    is_coco = isinstance(content, dict) and {"images", "annotations", "categories"} <= set(content)
    return content if is_coco else None


def read_coco(files: Sequence[tuple[str, dict[str, Any]]]) -> Annotations:
    """Join parsed files. A class has the id that it has in the first file with its name."""
    ids: dict[str, int] = {}
    file_ids = []
    for path, content in files:
        with _blaming(path, "categories"):
            names = _category_names(content)
        for own, name in names.items():
            if name not in ids:
                ids[name] = max(ids.values()) + 1 if own in ids.values() else own
        file_ids.append({own: ids[name] for own, name in names.items()})
    classes = sorted(ids, key=ids.__getitem__)
    labels = {ids[name]: label for label, name in enumerate(classes)}
    entries = []
    for (path, content), shared in zip(files, file_ids, strict=True):
        entries += _entries(path, content, {str(own): labels[shared[own]] for own in shared})
    return Annotations(entries, classes, list(labels))


@contextmanager
def _blaming(path: str, part: str) -> Iterator[None]:
    try:
        yield
    except KeyError as error:
        raise ValueError(f"{path}: one of its {part} has no {error}.") from error
    except (AttributeError, OverflowError, TypeError, ValueError) as error:
        raise ValueError(f"{path}: one of its {part} is malformed: {error}") from error


def _key(id: Any) -> str:
    """Return one key for 7, "7" and the 7.0 that pandas writes."""
    return str(int(id) if isinstance(id, float) and id.is_integer() else id)


def _category_names(content: dict[str, Any]) -> dict[int, str]:
    names = {int(item["id"]): clean_name(item["name"]) for item in content["categories"]}
    if not len(content["categories"]) == len(names) <= MAX_CLASSES:
        raise ValueError(f"ids must differ, and there can be at most {MAX_CLASSES:,}")
    counts = Counter(names.values())
    if len(counts) == len(names):
        return names
    # Roboflow adds an unused parent category, which may be named like a real one.
    used = {_key(item.get("category_id")) for item in content["annotations"]}
    names = {id: name for id, name in names.items() if counts[name] == 1 or str(id) in used}
    counts = Counter(names.values())
    return {id: name if counts[name] == 1 else f"{name} ({id})" for id, name in names.items()}


def _entries(path: str, content: dict[str, Any], labels: dict[str, int]) -> list[Entry]:
    entries: dict[str, Entry] = {}
    with _blaming(path, "images"):
        for image in content["images"]:
            size = stated_size(image.get("height"), image.get("width"))
            name = str(image.get("file_name") or image["coco_url"])
            if _key(image["id"]) in entries:
                raise ValueError(f"the id {image['id']} is used twice")
            entries[_key(image["id"])] = Entry(path, (name,), size=size, id=image["id"])
    with _blaming(path, "annotations"):
        items = list(content.pop("annotations"))
    for index, item in enumerate(items):
        try:
            entry, label = entries[_key(item["image_id"])], labels[_key(item["category_id"])]
            x, y, width, height = map(float, item["bbox"])
            area, crowd = float(item.get("area") or math.nan), bool(int(item.get("iscrowd") or 0))
        except (KeyError, OverflowError, TypeError, ValueError) as error:
            raise ValueError(
                f"{path}: annotations[{index}] needs a listed image_id and category_id, and a bbox "
                f"of four numbers, but is {json.dumps(item)[:200]}"
            ) from error
        entry.boxes.append(Box(x, y, x + width, y + height, label, index, crowd, False, area))
        items[index] = None
    return list(entries.values())
