"""Opening an exported ONNX file, without waiting for Lightning's import."""

from collections.abc import Collection
from pathlib import Path
from typing import Any

from lightning_tricks.data.decoding import as_size
from lightning_tricks.data.detection.batches import View
from lightning_tricks.data.detection.new_images import NewCanvases
from lightning_tricks.data.detection.stored import StoredFormat
from lightning_tricks.data.image_format import ImageFormat, read_format
from lightning_tricks.data.new_images import NewImages
from lightning_tricks.deploy.engines.onnx_runtime import onnx_session
from lightning_tricks.inference.exported_facts import calibrated, read_facts, stored_data
from lightning_tricks.inference.onnx_tasks import OnnxClassifier, OnnxDetector
from lightning_tricks.layers.detections import Selection
from lightning_tricks.storage.checkpoints import Checkpoint


def open_onnx(path: Path, trust: Collection[str] = ()) -> tuple[Any, Any]:
    """Return the model, and what prepares its images."""
    if not path.is_file():
        raise FileNotFoundError(f"There is no file {path}.")
    try:
        # Given bytes, ONNX Runtime reads no further files that the model names.
        session = onnx_session(path.read_bytes())
    except ImportError:
        raise
    except Exception as error:  # Its errors have no common class.
        raise ValueError(f"{path} is no ONNX model, or is cut short: {error}") from error
    file = Checkpoint(path, {"state_dict": {}}, path.stat().st_size)
    facts = read_facts(file, session.get_modelmeta().custom_metadata_map)
    data = _preparation(file, facts, trust)
    if "classifier" in facts:
        return calibrated(OnnxClassifier(session, data.multi_label), file, facts), data
    with file.blamed():
        given = facts["detector"]
        names = "score_threshold", "nms_threshold", "max_detections", "box_voting"
        selection = Selection(*(given[name] for name in names))
        lowest = facts.get("suppressed_below")
        if lowest is not None and not 0 <= lowest < 1:
            raise ValueError(f"it suppresses below {lowest}, which is no score.")
    return calibrated(OnnxDetector(session, selection, lowest), file, facts), data


def _preparation(file: Checkpoint, facts: dict[str, Any], trust: Collection[str]) -> Any:
    with file.blamed():
        state = facts | facts["preprocessing"]
        if "detector" in facts:
            if state["channels"] not in (1, 3):
                raise ValueError("The stored channels must be 1 or 3.")
            stored = StoredFormat.read(state)
            view = View(state["channels"], as_size(state["size"]), stored.resize, stored.levels)
            return NewCanvases(stored.categories, view)
        if "transforms" not in state:
            return NewImages(ImageFormat(**read_format(state)), None)
    # Transforms are built as a checkpoint's are.
    return stored_data(file, facts, trust)
