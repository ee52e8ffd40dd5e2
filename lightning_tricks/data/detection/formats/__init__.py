"""A reader for each annotation format."""

from collections.abc import Callable
from typing import Any, Literal

from lightning_tricks.data.detection.annotations import ClassNumbers, Entry
from lightning_tricks.data.detection.formats.box_csv import read_box_csv
from lightning_tricks.data.detection.formats.create_ml import read_create_ml
from lightning_tricks.data.detection.formats.cvat import read_cvat
from lightning_tricks.data.detection.formats.keras_yolo import read_keras_yolo
from lightning_tricks.data.detection.formats.label_studio import read_label_studio
from lightning_tricks.data.detection.formats.labelme import read_labelme
from lightning_tricks.data.detection.formats.voc import read_voc
from lightning_tricks.data.report import Report

Format = Literal[
    "coco", "voc", "yolo", "cvat", "labelme", "label_studio", "create_ml", "csv", "keras_yolo"
]

TITLES: dict[Format, str] = {
    "coco": "COCO JSON",
    "voc": "Pascal VOC XML",
    "yolo": "YOLO txt",
    "cvat": "CVAT XML",
    "labelme": "LabelMe JSON",
    "label_studio": "Label Studio JSON",
    "create_ml": "Create ML JSON",
    "csv": "CSV of boxes",
    "keras_yolo": "Keras YOLO txt",
}
#: What the tools' files get converted to for training. So these win where both are there.
TRAINING_FORMATS: tuple[Format, ...] = "coco", "voc", "yolo"
#: These have a file for each image, whose name says nothing about a split.
PER_IMAGE: tuple[Format, ...] = "voc", "yolo", "labelme"
#: The formats whose classes are known by name. Each takes a path and what is known of that file.
READERS: dict[Format, Callable[[str, Any, ClassNumbers, Report], list[Entry]]] = {
    "voc": read_voc,
    "cvat": read_cvat,
    "labelme": read_labelme,
    "label_studio": read_label_studio,
    "create_ml": read_create_ml,
    "csv": read_box_csv,
    "keras_yolo": read_keras_yolo,
}
