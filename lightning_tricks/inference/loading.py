"""`load`: a predictor from whichever file holds it."""

from collections.abc import Collection
from contextlib import ExitStack
from pathlib import Path

import torch

from lightning_tricks.core.hardware import AUTOCAST, best_device, fastest_dtype
from lightning_tricks.inference.onnx_files import open_onnx
from lightning_tricks.inference.predictor import Predictor
from lightning_tricks.storage.paths import PathLike, as_path, is_onnx


def load(
    path: PathLike,
    use: str | None = None,
    device: torch.device | str | None = None,
    trust: Collection[str] = (),
    cfg: PathLike | None = None,
    names: PathLike | None = None,
) -> Predictor:
    """Open a classifier or a detector for `predict`. It needs no dataset.

    Args:
        path: A run folder, a checkpoint, an exported `.onnx` or `.safetensors`, or Darknet's
            `.weights`.
        use: Which of a run's weights, as in `Run.using`; by default those that it serves.
        device: By default the best one. An ONNX file runs on the CPU.
        trust: Packages whose classes the file may name, beside the known ones.
        cfg: The `.cfg` of Darknet weights; by default the one of the same name.
        names: Likewise their class names. Without any, the classes are numbered.
    """
    path = as_path(path)
    if is_onnx(path) and not (use or cfg or names):
        model, data = open_onnx(path, trust)
        return Predictor(model, data, torch.device(device or "cpu"))
    return _load_task(path, use, torch.device(device or best_device()), trust, cfg, names)


def _load_task(
    path: Path,
    use: str | None,
    device: torch.device,
    trust: Collection[str],
    cfg: PathLike | None,
    names: PathLike | None,
) -> Predictor:
    # These import Lightning, which an ONNX file need not wait for.
    from lightning_tricks.inference.model_files import is_model_file, open_model_file
    from lightning_tricks.runs.run import Run
    from lightning_tricks.tasks import Classifier, Detector

    if is_model_file(path):
        if use:
            raise ValueError(f"`use` chooses among the weights of a run. {path} has one set.")
        model, data = open_model_file(path, cfg, names, trust)
        return Predictor(model, data, device)
    if cfg or names:
        raise ValueError(f"cfg and names are for Darknet weights. {path} describes itself.")

    run = Run.open(path, trust=trust)
    if not isinstance(run.model, Classifier | Detector):
        raise ValueError(
            f"{path} holds a {type(run.model).__name__}, and load takes a Classifier or a "
            "Detector. Run.open(path).model gives any module."
        )
    run.require("load", data=["unlabelled_sample"])
    run.model.to(device)
    held = ExitStack()
    if use:
        held.enter_context(run.using(use))
    dtype = fastest_dtype(device) if run.precision in AUTOCAST else torch.float32
    return Predictor(run.model, run.data, device, dtype, held)
