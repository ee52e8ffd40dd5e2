"""A table with a row for each box: TensorFlow's, with a header, or Keras RetinaNet's, without."""

import csv
import io
import re
from dataclasses import dataclass

from lightning_tricks.data.detection.annotations import (
    Box,
    ClassNumbers,
    Entry,
    blaming,
    number,
    stated_size,
)
from lightning_tricks.data.folders import IMAGE_SUFFIXES
from lightning_tricks.data.report import Report

HEADINGS = {
    "image": ("filename", "image", "imagename", "imagepath", "imageid", "file", "path"),
    "class": ("class", "classname", "label", "labelname", "category", "name"),
    "x1": ("xmin", "x1"),
    "y1": ("ymin", "y1"),
    "x2": ("xmax", "x2"),
    "y2": ("ymax", "y2"),
}
CORNERS = "x1", "y1", "x2", "y2"
RETINANET = {"image": 0, "x1": 1, "y1": 2, "x2": 3, "y2": 4, "class": 5}


@dataclass(frozen=True)
class BoxTable:
    """A file's text, and the position of each column in it."""

    text: str
    delimiter: str
    columns: dict[str, int]
    has_header: bool


def parse_box_table(text: str) -> BoxTable | None:
    """Return None for any other table."""
    first_line = re.match(r"\s*(.{0,10000})", text)[1]  # type: ignore[index]
    delimiter = max("\t;,", key=first_line.count)
    try:
        cells = next(csv.reader(first_line.splitlines()[:1], delimiter=delimiter), [])
    except csv.Error:
        return None
    positions = {re.sub(r"[\W_]", "", cell.lower()): place for place, cell in enumerate(cells)}
    columns = {
        column: positions[name]
        for column, names in HEADINGS.items()
        for name in reversed(names)
        if name in positions
    }
    if columns.keys() == HEADINGS.keys():
        sides = {side: positions[side] for side in ("height", "width") if side in positions}
        return BoxTable(text, delimiter, columns | sides, has_header=True)
    if len(cells) == len(RETINANET) and cells[0].strip().lower().endswith(IMAGE_SUFFIXES):
        return BoxTable(text, delimiter, RETINANET, has_header=False)
    return None


def read_box_csv(path: str, table: BoxTable, classes: ClassNumbers, report: Report) -> list[Entry]:
    entries: dict[str, Entry] = {}
    reader = csv.reader(io.StringIO(table.text, newline=""), delimiter=table.delimiter)
    rows = (cells for cells in reader if any(map(str.strip, cells)))
    try:
        if table.has_header:
            next(rows)
        for cells in rows:
            with blaming(f"{path}:{reader.line_num}: this row"):
                if len(cells) <= max(table.columns.values()):
                    raise ValueError("it has too few cells.")
                row = {column: cells[place].strip() for column, place in table.columns.items()}
                entry = entries.setdefault(row["image"], Entry(path, (row["image"],)))
                _add_row(entry, row, reader.line_num, classes)
    except csv.Error as error:
        raise ValueError(f"{path}:{reader.line_num}: cannot read it: {error}") from error
    return list(entries.values())


def _add_row(entry: Entry, row: dict[str, str], line: int, classes: ClassNumbers) -> None:
    # A row without a box names an image that shows no object.
    if not any(row[column] for column in CORNERS):
        return
    x1, y1, x2, y2 = (number(row[column]) for column in CORNERS)
    if x2 < x1 or y2 < y1 or not row["class"]:
        raise ValueError("it needs the corners xmin, ymin, xmax and ymax, and a class.")
    size = stated_size(row.get("height"), row.get("width"))
    # Some scripts put the box's own sides into those columns.
    if size and abs(size[0] - (y2 - y1)) + abs(size[1] - (x2 - x1)) > 2:
        entry.size = size
    entry.boxes.append(Box(x1, y1, x2, y2, classes.label(row["class"]), line))
