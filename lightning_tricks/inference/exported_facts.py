"""What an exported file says about its model and its images."""

import json
from collections.abc import Collection, Mapping
from typing import Any

from lightning_tricks import data as datamodules
from lightning_tricks.answers.calibration import Calibration
from lightning_tricks.storage.checkpoints import Checkpoint
from lightning_tricks.storage.formats import ARGUMENT_KEYS

FIELDS = (
    *("classes", "category_ids", "multi_label", "preprocessing", "network", "members"),
    *("classifier", "detector", "suppressed_below", "calibration"),
)


def calibrated(model: Any, file: Checkpoint, facts: dict[str, Any]) -> Any:
    if "calibration" in facts:
        with file.blamed():
            calibration = Calibration.read(facts["calibration"], model.default_calibration)
        if calibration != model.default_calibration:
            model.keep_calibration(calibration)
    return model


def read_facts(file: Checkpoint, metadata: Mapping[str, str]) -> dict[str, Any]:
    if not (metadata.keys() & {"classifier", "detector"} and "preprocessing" in metadata):
        raise ValueError(
            f"{file.path} does not say that it classifies or detects, and how its images are "
            "prepared. Write it with `lightning-tricks export`, from a classifier or a detector."
        )
    with file.blamed():
        return {name: json.loads(metadata[name]) for name in FIELDS if name in metadata}


def stored_data(file: Checkpoint, facts: dict[str, Any], trust: Collection[str]) -> Any:
    """Return a DataModule that prepares images as the file says."""
    with file.blamed():
        steps = facts["preprocessing"]
        if "detector" in facts:
            kind: Any = datamodules.DetectionData
            arguments = {"image_size": steps["size"], "channels": steps["channels"]}
        elif steps.get("transforms", []) is None:
            raise ValueError("it could not store the run's eval_transforms. Load the run itself.")
        else:
            kind = datamodules.ImageData
            arguments = {"eval_transforms": steps.get("transforms")}
    file.content[ARGUMENT_KEYS["data"]] = arguments
    data = kind.rebuilt(file, trust, {})
    with file.blamed():
        data.load_state_dict(facts | steps | {"split": None})
    return data
