"""A Darknet `.cfg` and `.weights` as a task with its data."""

from pathlib import Path

from lightning_tricks.data import DetectionData
from lightning_tricks.data.detection.coco_classes import category_ids
from lightning_tricks.data.detection.formats.names import read_names
from lightning_tricks.deploy import load_darknet
from lightning_tricks.tasks.detector import Detector


def open_darknet_pair(
    cfg: Path, weights: Path, names: Path | None
) -> tuple[Detector, DetectionData]:
    """Return the detector, and a DataModule that knows its size, resizing and classes."""
    network = load_darknet(cfg, weights)
    labels = range(network.num_classes)
    classes = read_names(str(names), labels) if names else list(map(str, labels))
    if len(classes) != network.num_classes:
        raise ValueError(f"{names} has {len(classes)} names for {network.num_classes} classes.")
    data = DetectionData(image_size=network.image_size, channels=network.channels)  # type: ignore[arg-type]
    categories = {"classes": classes, "category_ids": category_ids(classes)}
    data.load_state_dict(categories | {"resize": network.resize, "split": None})
    return Detector(network).eval(), data
