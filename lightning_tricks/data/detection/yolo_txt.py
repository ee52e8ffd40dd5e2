"""YOLO's format: a text file for each image, and a list of class names."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import yaml

from lightning_tricks.data.detection.annotations import (
    MAX_CLASSES,
    MAX_TEXT_BYTES,
    Annotations,
    Box,
    Entry,
    check_size,
    clean_name,
)
from lightning_tricks.storage.files import read_text

YAML_SUFFIXES = ".yaml", ".yml"
MAX_YAML_BYTES = 2_000_000
# A value further than this outside 0 to 1 is no overshoot: the file is in other units.
MAX_OVERSHOOT = 0.5


def read_lines(path: str) -> list[tuple[int, str]]:
    """Return the numbers and text of the lines that are neither blank nor comments."""
    lines = enumerate(map(str.strip, read_text(check_size(path, MAX_TEXT_BYTES)).splitlines()), 1)
    return [(number, line) for number, line in lines if line and not line.startswith("#")]


def read_yaml(path: str) -> dict[str, Any]:
    """Return a `data.yaml` with all values as text, so that a class `no` or `010` stays that."""
    try:
        content = yaml.load(read_text(check_size(path, MAX_YAML_BYTES)), yaml.BaseLoader)
    except (yaml.YAMLError, RecursionError) as error:
        raise ValueError(f"{path} is not YAML: {error}") from error
    return content if isinstance(content, dict) else {}


def read_names(path: str) -> list[str]:
    """Return the class names of a `data.yaml`, or of a file with one on each line."""
    if path.lower().endswith(YAML_SUFFIXES):
        names = read_yaml(path).get("names", [])
        if isinstance(names, dict):
            names = [names.get(str(label)) for label in range(len(names))]
    else:
        names = [line for _, line in read_lines(path)]
    if not (isinstance(names, list) and names and all(isinstance(name, str) for name in names)):
        raise ValueError(f"{path} must list the class names, or number them from 0 without gaps.")
    names = list(map(clean_name, names))
    if not len(set(names)) == len(names) <= MAX_CLASSES:
        raise ValueError(f"{path} must have at most {MAX_CLASSES:,} names, and none twice.")
    return names


def read_yolo(paths: Sequence[str], names: list[str] | None) -> Annotations:
    """Read label files. Without `names`, classes are called by their numbers."""
    entries = []
    for path in paths:
        entries.append(entry := Entry(path, (Path(path).stem,)))
        for number, line in read_lines(path):
            try:
                entry.boxes.append(_box(line, number, len(names) if names else MAX_CLASSES))
            except ValueError as error:
                raise ValueError(f"{path}:{number}: {line[:80]!r} {error}") from error
    labels = (box.label for entry in entries for box in entry.boxes)
    classes = names or list(map(str, range(max(labels, default=0) + 1)))
    return Annotations(entries, classes, list(range(len(classes))), normalised=True)


def _numbers(line: str) -> list[float]:
    line = line.partition("#")[0].strip()
    words = re.split(r"[\s;]+", line.strip(";"))
    # Between digits, and with other separators around, a comma is a decimal comma.
    if len(words) >= 5 and all(re.fullmatch(r"[^,]+(,\d[^,]*)?", word) for word in words):
        return [float(word.replace(",", ".")) for word in words]
    return [float(word) for word in re.split(r"[\s,;]+", line.strip(",; "))]


def _box(line: str, number: int, classes: int) -> Box:
    try:
        label, *values = _numbers(line)
    except ValueError:
        raise ValueError("is not made of numbers.") from None
    if len(values) != 4 and (len(values) < 6 or len(values) % 2):
        raise ValueError("is neither `class x y width height` nor a class and a polygon.")
    if not (label.is_integer() and 0 <= label < classes):
        raise ValueError(f"has the class {label:g}, but classes go from 0 to {classes - 1}.")
    if not all(-MAX_OVERSHOOT <= value <= 1 + MAX_OVERSHOOT for value in values):
        raise ValueError("must be in shares of the image, from 0 to 1, not in pixels.")
    if len(values) > 4:
        xs, ys = values[::2], values[1::2]
        return Box(min(xs), min(ys), max(xs), max(ys), int(label), number)
    x, y, width, height = values
    return Box(x - width / 2, y - height / 2, x + width / 2, y + height / 2, int(label), number)
