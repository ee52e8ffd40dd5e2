"""A task and its data, from an exported file or a Darknet pair."""

import json
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

from lightning.pytorch import LightningModule
from safetensors import safe_open

from lightning_tricks.data import DetectionData, ImageData
from lightning_tricks.deploy.engines.onnx_runtime import onnx_session
from lightning_tricks.inference.onnx_tasks import OnnxClassifier, OnnxDetector
from lightning_tricks.layers.detections import Selection
from lightning_tricks.storage.checkpoints import Checkpoint
from lightning_tricks.storage.formats import ARGUMENT_KEYS
from lightning_tricks.storage.paths import PathLike, as_path
from lightning_tricks.storage.weight_files import put_weights, read_weights, require_fit
from lightning_tricks.tasks import Classifier, Detector, MultiLabelClassifier
from lightning_tricks.tasks.calibration import Calibration
from lightning_tricks.tasks.darknet_pair import open_darknet_pair

Opened = tuple[LightningModule, Any]
EXPORTED = ".onnx", ".safetensors"
DARKNET = ".weights", ".cfg"
FIELDS = (
    *("classes", "category_ids", "multi_label", "preprocessing", "network", "members"),
    *("classifier", "detector", "suppressed_below", "calibration"),
)


def is_model_file(path: Path) -> bool:
    """Tell whether a path names one of these files, and not a run or its checkpoint."""
    return path.suffix.lower() in (*EXPORTED, *DARKNET) and not path.is_dir()


def open_model_file(
    path: Path,
    cfg: PathLike | None = None,
    names: PathLike | None = None,
    trust: Collection[str] = (),
) -> Opened:
    """Return a task in evaluation mode, and a DataModule that prepares its images."""
    if not path.is_file():
        raise FileNotFoundError(f"There is no file {path}.")
    suffix = path.suffix.lower()
    if suffix in DARKNET:
        return _open_darknet(path, as_path(cfg) if cfg else None, as_path(names) if names else None)
    if cfg or names:
        raise ValueError(f"cfg and names are for Darknet weights. {path} describes itself.")
    model, data = _open_onnx(path, trust) if suffix == ".onnx" else _open_safetensors(path, trust)
    return model.eval(), data


def _open_darknet(path: Path, cfg: Path | None, names: Path | None) -> Opened:
    weights = path.with_suffix(".weights") if path.suffix.lower() == ".cfg" else path
    cfg = cfg or path.with_suffix(".cfg")
    for file in weights, cfg:
        if not file.is_file():
            raise FileNotFoundError(f"There is no {file}. Give the .weights, and its cfg.")
    if names is None and path.with_suffix(".names").is_file():
        names = path.with_suffix(".names")
    return open_darknet_pair(cfg, weights, names)


def _open_onnx(path: Path, trust: Collection[str]) -> Opened:
    try:
        # Given bytes, ONNX Runtime reads no further files that the model names.
        session = onnx_session(path.read_bytes())
    except ImportError:
        raise
    except Exception as error:  # Its errors have no common class.
        raise ValueError(f"{path} is no ONNX model, or is cut short: {error}") from error
    file = Checkpoint(path, {"state_dict": {}}, path.stat().st_size)
    facts = _facts(file, session.get_modelmeta().custom_metadata_map)
    data = _data(file, facts, trust)
    if "classifier" in facts:
        return _calibrated(OnnxClassifier(session, data.multi_label), file, facts), data
    with file.blamed():
        given = facts["detector"]
        names = "score_threshold", "nms_threshold", "max_detections", "box_voting"
        selection = Selection(*(given[name] for name in names))
        lowest = facts.get("suppressed_below")
        if lowest is not None and not 0 <= lowest < 1:
            raise ValueError(f"it suppresses below {lowest}, which is no score.")
    return _calibrated(OnnxDetector(session, selection, lowest), file, facts), data


def _open_safetensors(path: Path, trust: Collection[str]) -> Opened:
    file = Checkpoint(path, {"state_dict": read_weights(path)}, path.stat().st_size)
    with safe_open(path, "pt") as opened:
        facts = _facts(file, opened.metadata() or {})
    data = _data(file, facts, trust)
    with file.blamed():
        arguments = dict(facts.get("classifier") or facts["detector"])
    is_whole = arguments.pop("network_suffices", True) and "members" not in facts
    if not (is_whole and facts.get("network")):
        raise ValueError(f"{path} does not describe all of its model. Export the run to .onnx.")
    task: Any = Detector
    if "classifier" in facts:
        task = MultiLabelClassifier if data.multi_label else Classifier
    file.content[ARGUMENT_KEYS["model"]] = arguments | {"network": facts["network"]}
    model = task.rebuilt(file, trust, {})
    require_fit(model.network.state_dict(), file.weights, path)
    put_weights(model.network, file.weights)
    return _calibrated(model, file, facts), data


def _calibrated(model: Any, file: Checkpoint, facts: dict[str, Any]) -> Any:
    if "calibration" in facts:
        with file.blamed():
            calibration = Calibration.read(facts["calibration"], model.default_calibration)
        if calibration != model.default_calibration:
            model.keep_calibration(calibration)
    return model


def _facts(file: Checkpoint, metadata: Mapping[str, str]) -> dict[str, Any]:
    if not (metadata.keys() & {"classifier", "detector"} and "preprocessing" in metadata):
        raise ValueError(
            f"{file.path} does not say that it classifies or detects, and how its images are "
            "prepared. Write it with `lightning-tricks export`, from a classifier or a detector."
        )
    with file.blamed():
        return {name: json.loads(metadata[name]) for name in FIELDS if name in metadata}


def _data(file: Checkpoint, facts: dict[str, Any], trust: Collection[str]) -> Any:
    with file.blamed():
        steps = facts["preprocessing"]
        if "detector" in facts:
            kind: Any = DetectionData
            arguments = {"image_size": steps["size"], "channels": steps["channels"]}
        elif steps.get("transforms", []) is None:
            raise ValueError("it could not store the run's eval_transforms. Load the run itself.")
        else:
            kind = ImageData
            arguments = {"eval_transforms": steps.get("transforms")}
    file.content[ARGUMENT_KEYS["data"]] = arguments
    data = kind.rebuilt(file, trust, {})
    with file.blamed():
        data.load_state_dict(facts | steps | {"split": None})
    return data
