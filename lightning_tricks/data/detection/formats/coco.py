"""COCO's JSON format."""

import json
import math
from collections import Counter
from collections.abc import Mapping
from typing import Any

from lightning_tricks.data.detection.annotations import (
    Annotations,
    Box,
    Entry,
    blaming,
    check_class_count,
    clean_name,
    stated_size,
)
from lightning_tricks.data.detection.formats.names import distinct_names
from lightning_tricks.data.split_names import split_of


def is_coco(content: Any) -> bool:
    return isinstance(content, dict) and {"images", "annotations", "categories"} <= content.keys()


def read_coco(files: Mapping[str, dict[str, Any]]) -> Annotations:
    """Join parsed files. A class has the id that it has in the first file with its name."""
    ids: dict[str, int] = {}
    taken: set[int] = set()
    highest = 0
    file_ids = []
    for path, content in files.items():
        with blaming(f"{path}: one of its categories"):
            names = _category_names(content)
            for own, name in names.items():
                if name not in ids:
                    ids[name] = highest + 1 if own in taken else own
                    taken.add(ids[name])
                    highest = max(highest, ids[name])
            check_class_count(len(ids))
        file_ids.append({own: ids[name] for own, name in names.items()})
    classes = sorted(ids, key=ids.__getitem__)
    labels = {ids[name]: label for label, name in enumerate(classes)}
    entries = []
    for (path, content), shared in zip(files.items(), file_ids, strict=True):
        entries += _entries(path, content, {str(own): labels[shared[own]] for own in shared})
    return Annotations(entries, classes, list(labels))


def _key(id: Any) -> str:
    """Return one key for 7, "7" and the 7.0 that pandas writes."""
    return str(int(id) if isinstance(id, float) and id.is_integer() else id)


def _category_names(content: dict[str, Any]) -> dict[int, str]:
    """Return each class's name by its id, less the parents and namesakes that have no boxes."""
    categories = content["categories"]
    check_class_count(len(categories))
    names = {int(item["id"]): clean_name(item["name"]) for item in categories}
    if len(names) < len(categories):
        raise ValueError("their ids must differ")
    parents = {int(item["id"]): clean_name(item.get("supercategory")) for item in categories}
    parent_names = set(parents.values())
    counts = Counter(names.values())
    # Roboflow starts with a parent of all classes, which may be named like one of them.
    spare = {
        id
        for id, name in names.items()
        if counts[name] > 1 or (name in parent_names and parents[id] != name)
    }
    if spare:
        used = {_key(item.get("category_id")) for item in content["annotations"]}
        names = {id: name for id, name in names.items() if id not in spare or str(id) in used}
    return dict(zip(names, distinct_names(names), strict=True))


def _entries(path: str, content: dict[str, Any], labels: dict[str, int]) -> list[Entry]:
    entries: dict[str, Entry] = {}
    with blaming(f"{path}: one of its images"):
        for image in content["images"]:
            size = stated_size(image.get("height"), image.get("width"))
            name = str(image.get("file_name") or image["coco_url"])
            key = _key(image["id"])
            if key in entries:
                raise ValueError(f"the id {image['id']} is used twice")
            entries[key] = Entry(path, (name,), size=size, id=image["id"], items="annotations")
            entries[key].split = split_of(str(image.get("split", "")))
    with blaming(f"{path}: its list of annotations"):
        items = list(content.pop("annotations"))
    for index, item in enumerate(items):
        try:
            entry = entries[_key(item["image_id"])]
            label = labels[_key(item["category_id"])]
            x, y, width, height = map(float, item["bbox"])
            area = float(item.get("area") or math.nan)
            crowd = bool(int(item.get("iscrowd") or 0))
        except (KeyError, OverflowError, TypeError, ValueError) as error:
            raise ValueError(
                f"{path}: annotations[{index}] needs a listed image_id and category_id, and a bbox "
                f"of four numbers, but is {json.dumps(item)[:200]}"
            ) from error
        entry.boxes.append(Box(x, y, x + width, y + height, label, index, crowd, False, area))
        items[index] = None
    return list(entries.values())
