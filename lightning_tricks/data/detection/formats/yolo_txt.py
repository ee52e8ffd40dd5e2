"""YOLO's format: a text file for each image, and a list of class names."""

import re
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from lightning_tricks.data.detection.annotations import (
    MAX_CLASSES,
    Annotations,
    Box,
    Entry,
    blaming,
    check_class_count,
    enclosing,
)
from lightning_tricks.data.detection.formats.documents import YAML_SUFFIXES, read_lines, read_yaml
from lightning_tricks.data.detection.formats.names import read_names

LongRows = Literal["polygons", "keypoints"]
# A value further than this outside 0 to 1 is no overshoot: the file is in other units.
MAX_OVERSHOOT = 0.5
# How far a box may stick out of the image, or a keypoint out of its box, as a share of the image.
SLACK = 0.02
DOUBTFUL_SHARE = 0.9
KEYPOINT_HINT = "If they are a box and its keypoints, set --data.long_rows keypoints."
NUMBER = re.compile(r"[-+.\d]+(e[-+]?\d+)?")


def has_rows(path: str) -> bool | None:
    """Tell a label file from a caption or a note. An empty file may be either, and gives None."""
    try:
        lines = read_lines(path)
    except ValueError:
        return False
    if not lines:
        return None
    words = re.split(r"[\s,;]+", lines[0][1].partition("#")[0].strip())
    numbers = sum(bool(NUMBER.fullmatch(word)) for word in words)
    return numbers >= 3 and 2 * numbers > len(words)


def read_yolo(names_of: Mapping[str, str | None], long_rows: LongRows | None) -> Annotations:
    """Read label files, given each one's file of names. Without any, classes are their numbers."""
    groups: dict[str | None, list[str]] = defaultdict(list)
    for path, names_file in names_of.items():
        groups[names_file].append(path)
    entries: list[Entry] = []
    labels: dict[str, int] = {}
    for names_file, paths in groups.items():
        rows = _Rows("keypoints" if not long_rows and _has_keypoints(names_file) else long_rows)
        own = [rows.entry(path) for path in paths]
        rows.refuse_doubtful()
        names = _names(own, names_file)
        # Each folder may have its own list, in another order.
        shared = [labels.setdefault(name, len(labels)) for name in names]
        with blaming(str(names_file)):
            check_class_count(len(labels))
        if shared != list(range(len(names))):
            for entry in own:
                entry.boxes = [box._replace(label=shared[box.label]) for box in entry.boxes]
        entries += own
    return Annotations(entries, list(labels), list(labels.values()), normalised=True)


def _has_keypoints(names_file: str | None) -> bool:
    if names_file is None or not names_file.lower().endswith(YAML_SUFFIXES):
        return False
    return "kpt_shape" in read_yaml(names_file)


def _names(entries: list[Entry], names_file: str | None) -> list[str]:
    used = {box.label for entry in entries for box in entry.boxes}
    if names_file is None:
        return list(map(str, range(max(used, default=0) + 1)))
    names = read_names(names_file, used)
    for entry in entries:
        for box in entry.boxes:
            if box.label >= len(names):
                raise ValueError(
                    f"{entry.place(box.line)}: this row has the class {box.label}, but classes go "
                    f"from 0 to {len(names) - 1} in {names_file}."
                )
    return names


def _numbers(line: str) -> list[float]:
    line = line.partition("#")[0].strip()
    words = re.split(r"[\s;]+", line.strip(";"))
    # Between digits, and with other separators around, a comma is a decimal comma.
    if len(words) >= 5 and all(re.fullmatch(r"[^,]+(,\d[^,]*)?", word) for word in words):
        return [float(word.replace(",", ".")) for word in words]
    return [float(word) for word in re.split(r"[\s,;]+", line.strip(",; "))]


@dataclass
class _Rows:
    """Turns rows into boxes, and notices if those that it took for polygons may be none."""

    long_rows: LongRows | None
    lengths: set[int] = field(default_factory=set)
    polygons: int = 0
    doubtful: list[str] = field(default_factory=list)

    def entry(self, path: str) -> Entry:
        entry = Entry(path, (Path(path).stem,))
        for number, line in read_lines(path):
            try:
                entry.boxes.append(self._box(line, path, number))
            except ValueError as error:
                raise ValueError(f"{path}:{number}: {line[:80]!r} {error}") from error
        return entry

    def _box(self, line: str, path: str, number: int) -> Box:
        try:
            label, *values = _numbers(line)
        except ValueError:
            raise ValueError("is not made of numbers.") from None
        if self.long_rows == "keypoints" and len(values) >= 6:
            values = values[:4]
        hint = f" It has further numbers. {KEYPOINT_HINT}" if len(values) >= 6 else ""
        if len(values) != 4 and (len(values) < 6 or len(values) % 2):
            raise ValueError(
                f"is neither `class x y width height` nor a class and a polygon.{hint}"
            )
        if not (label.is_integer() and 0 <= label < MAX_CLASSES):
            raise ValueError(f"has the class {label:g}, not one from 0 to {MAX_CLASSES - 1:,}.")
        if not all(-MAX_OVERSHOOT <= value <= 1 + MAX_OVERSHOOT for value in values):
            raise ValueError(f"must be in shares of the image, from 0 to 1, not in pixels.{hint}")
        if len(values) == 4:
            x, y, width, height = values
            corners = x - width / 2, y - height / 2, x + width / 2, y + height / 2
            return Box(*corners, int(label), number)
        self.polygons += 1
        self.lengths.add(len(values))
        if self.long_rows is None and len(self.lengths) == 1 and _fits_keypoints(values):
            self.doubtful.append(f"{path}:{number}")
        return Box(*enclosing(zip(values[::2], values[1::2], strict=True)), int(label), number)

    def refuse_doubtful(self) -> None:
        if len(self.lengths) == 1 and len(self.doubtful) >= DOUBTFUL_SHARE * self.polygons:
            raise ValueError(
                f"Rows such as {self.doubtful[0]} all have {min(self.lengths)} numbers after the "
                f"class. {KEYPOINT_HINT} If they are outlines, set --data.long_rows polygons."
            )


def _fits_keypoints(values: list[float]) -> bool:
    """Tell whether a row also makes sense as a box within the image, with points in that box."""
    x, y, width, height = values[:4]
    if min(x - width / 2, y - height / 2, 1 - x - width / 2, 1 - y - height / 2) < -SLACK:
        return False
    if len(values) == 8:
        # An oriented box, whose diagonals share their middle.
        skews = [values[i] + values[i + 4] - values[i + 2] - values[i + 6] for i in (0, 1)]
        if max(map(abs, skews)) < 1e-3:
            return False
    rest = values[4:]
    has_visibility = len(rest) % 3 == 0 and all(value in (0, 1) for value in rest[2::3])
    step = 3 if has_visibility else 2
    # Zeros stand for a keypoint that is not there.
    points = [point for point in zip(rest[::step], rest[1::step], strict=True) if any(point)]
    inside = sum(
        abs(px - x) <= width / 2 + SLACK and abs(py - y) <= height / 2 + SLACK for px, py in points
    )
    return 2 * inside >= len(points)
