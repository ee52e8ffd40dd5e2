"""`load`, and what it returns."""

from collections.abc import Collection, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from itertools import groupby, islice
from typing import Any

import torch
from lightning.pytorch.utilities import move_data_to_device, rank_zero_warn
from torch import Tensor

from lightning_tricks.core.hardware import AUTOCAST, autocast, best_device, fastest_dtype
from lightning_tricks.inference.inputs import Input, each_input
from lightning_tricks.inference.model_files import is_model_file, open_model_file
from lightning_tricks.inference.results import Classification, Detections
from lightning_tricks.layers.detections import Boxes, confident
from lightning_tricks.runs.run import Run
from lightning_tricks.storage.paths import PathLike, as_path
from lightning_tricks.tasks import Classifier, Detector
from lightning_tricks.tasks.calibration import Calibration, in_use
from lightning_tricks.tasks.prediction_writers import freeze_network

BATCH_SIZE = 16
Result = Classification | Detections


class Predictor:
    """A classifier or detector with its own preprocessing. Get one from `load`.

    Attributes:
        classes: The names of its classes.
    """

    def __init__(
        self,
        model: Any,
        data: Any,
        device: torch.device,
        dtype: torch.dtype = torch.float32,
        held: ExitStack | None = None,
    ) -> None:
        self.classes: list[str] = list(data.class_names)
        self._model = model.to(device).eval()
        # Freezing replaces the weights by which this is found.
        self._calibration = in_use(model)
        self._data = data
        self._device = device
        self._dtype = dtype
        # It keeps the chosen weights in the model.
        self._held = held
        self._is_frozen = not hasattr(model, "network")
        self._detects = hasattr(model, "selection")

    @property
    def temperature(self) -> float:
        """What a classifier's logits are divided by."""
        return self._calibration.temperature

    @property
    def threshold(self) -> float | None:
        """The default of `min_score`, or None for one label an image."""
        return self._calibration.threshold

    def predict(self, images: Any, min_score: float | None = None) -> list[Result]:
        """Return a result for each image, in their order.

        Args:
            images: An image file or its bytes, a folder, a video file, a PIL image, an array or
                tensor, a batch of them, or a list of any of these. Arrays are grey, RGB or RGBA,
                as uint8 or as floats from 0 to 1, and are not normalised.
            min_score: The lowest score of a box, or the lowest probability of one of several
                labels; by default `threshold`.
        """
        return list(self.stream(images, min_score))

    def stream(self, images: Any, min_score: float | None = None) -> Iterator[Result]:
        """Yield what `predict` returns as it is made, which suits a long video."""
        calibration = self.calibration(min_score)
        describe = self._detections if self._detects else self._classification
        for given, output in self.outputs(images):
            yield describe(output, given, calibration)

    def outputs(self, images: Any) -> Iterator[tuple[Input, Any]]:
        """Yield each image with its plain logits, or with all of its boxes."""
        inputs = each_input(images)
        with ThreadPoolExecutor(torch.get_num_threads()) as pool:
            while chunk := list(islice(inputs, BATCH_SIZE)):
                samples = pool.map(self._data.unlabelled_sample, [each.image for each in chunk])
                outputs = []
                for _, alike in groupby(samples, lambda sample: sample[0].shape):
                    outputs += self._outputs(*zip(*alike, strict=True))
                yield from zip(chunk, outputs, strict=True)

    def calibration(self, min_score: float | None = None) -> Calibration:
        """Return the values to answer with, given a user's own threshold or none."""
        if min_score is None:
            return self._calibration
        chosen = in_use(self._model, min_score)
        if self._detects:
            baked_in = getattr(self._model, "suppressed_below", None)
            lowest = self._model.selection.min_score if baked_in is None else baked_in
            if 0 < min_score < lowest:
                rank_zero_warn(f"This model keeps no box that scores under {lowest:g}.")
        return chosen

    @torch.no_grad()
    def _outputs(self, images: tuple[Tensor, ...], targets: tuple[Any, ...]) -> list[Any]:
        batch = move_data_to_device((torch.stack(images), list(targets)), self._device)
        with autocast(self._device, self._dtype):
            if not self._is_frozen:
                freeze_network(self._model, batch[0], self._dtype, calls=0)
                self._is_frozen = True
            return list(move_data_to_device(self._model.predict_step(batch, 0), "cpu"))

    def _classification(
        self, logits: Tensor, given: Input, calibration: Calibration
    ) -> Classification:
        logits = logits[: len(self.classes)].float() / calibration.temperature
        threshold = calibration.threshold
        values = logits.softmax(0) if threshold is None else logits.sigmoid()
        ranked = sorted(zip(self.classes, values.tolist(), strict=True), key=lambda pair: -pair[1])
        label = ranked[0][0]
        labels = [label] if threshold is None else [name for name, p in ranked if p >= threshold]
        return Classification(label, labels, dict(ranked), given.source, given.frame)

    def _detections(self, found: Boxes, given: Input, calibration: Calibration) -> Detections:
        assert calibration.threshold is not None
        found = confident(found, calibration.threshold)
        # A network may have more outputs than the data has classes.
        is_named = found["labels"] < len(self.classes)
        boxes, scores, labels = (found[key][is_named] for key in ("boxes", "scores", "labels"))
        names = [self.classes[label] for label in labels.tolist()]
        return Detections(boxes, scores, names, given.source, given.frame)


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
    if device is None:
        device = "cpu" if path.suffix.lower() == ".onnx" else best_device()
    device = torch.device(device)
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
