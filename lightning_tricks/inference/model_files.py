"""A task and its data, from an exported file or a Darknet pair."""

from collections.abc import Collection
from pathlib import Path
from typing import Any

from safetensors import safe_open

from lightning_tricks.inference.exported_facts import calibrated, read_facts, stored_data
from lightning_tricks.inference.onnx_files import open_onnx
from lightning_tricks.storage.checkpoints import Checkpoint
from lightning_tricks.storage.formats import ARGUMENT_KEYS
from lightning_tricks.storage.paths import PathLike, as_path
from lightning_tricks.storage.weight_files import put_weights, read_weights, require_fit
from lightning_tricks.tasks import Classifier, Detector, MultiLabelClassifier
from lightning_tricks.tasks.darknet_pair import open_darknet_pair

Opened = tuple[Any, Any]
EXPORTED = ".onnx", ".safetensors"
DARKNET = ".weights", ".cfg"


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
    model, data = open_onnx(path, trust) if suffix == ".onnx" else _open_safetensors(path, trust)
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


def _open_safetensors(path: Path, trust: Collection[str]) -> Opened:
    file = Checkpoint(path, {"state_dict": read_weights(path)}, path.stat().st_size)
    with safe_open(path, "pt") as opened:
        facts = read_facts(file, opened.metadata() or {})
    data = stored_data(file, facts, trust)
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
    return calibrated(model, file, facts), data
