"""One text file for all images, as Roboflow's Keras and YOLOv4 exports have it.

Each line is an image's path and then `x1,y1,x2,y2,class` for each box, in pixels.
"""

import re

from lightning_tricks.data.detection.annotations import Box, ClassNumbers, Entry, blaming
from lightning_tricks.data.detection.formats.documents import read_lines
from lightning_tricks.data.detection.formats.names import read_names
from lightning_tricks.data.folders import IMAGE_SUFFIXES
from lightning_tricks.data.report import Report

SUFFIX = "|".join(map(re.escape, IMAGE_SUFFIXES))
LINE = re.compile(rf"(.*?(?:{SUFFIX}))(\s.*)?", re.IGNORECASE)
FIRST_BOX = re.compile(rf"({SUFFIX})\s+(-?[\d.]+,){{4}}\d+(\s|$)", re.IGNORECASE)


def is_keras_yolo(path: str) -> bool:
    return any(FIRST_BOX.search(line) for _, line in read_lines(path))


def read_keras_yolo(
    path: str, names_file: str | None, classes: ClassNumbers, report: Report
) -> list[Entry]:
    entries = []
    for number, line in read_lines(path):
        with blaming(f"{path}:{number}: this line"):
            match = LINE.fullmatch(line)
            if match is None:
                raise ValueError("it does not start with an image file.")
            entries.append(Entry(path, (match[1],)))
            for word in (match[2] or "").split():
                *corners, label = word.split(",")
                x1, y1, x2, y2 = map(float, corners)
                entries[-1].boxes.append(Box(x1, y1, x2, y2, int(label), number))
    used = {box.label for entry in entries for box in entry.boxes}
    names = dict(enumerate(read_names(names_file, used))) if names_file else {n: n for n in used}
    for entry in entries:
        for row, box in enumerate(entry.boxes):
            with blaming(f"{entry.place(box.line)}: this line"):
                if box.label not in names:
                    raise ValueError(f"{names_file} has no class {box.label}.")
                entry.boxes[row] = box._replace(label=classes.label(names[box.label]))
    return entries
