"""What `load` returns."""

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from itertools import groupby, islice
from typing import Any

import torch
from lightning_utilities import apply_to_collection
from torch import Tensor

from lightning_tricks.answers.calibration import Calibration, in_use
from lightning_tricks.core.hardware import autocast
from lightning_tricks.core.notices import warn
from lightning_tricks.inference.inputs import Input, each_input
from lightning_tricks.inference.results import Classification, Detections
from lightning_tricks.layers.detections import Boxes, confident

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
                warn(f"This model keeps no box that scores under {lowest:g}.")
        return chosen

    @torch.no_grad()
    def _outputs(self, images: tuple[Tensor, ...], targets: tuple[Any, ...]) -> list[Any]:
        batch = _moved((torch.stack(images), list(targets)), self._device)
        with autocast(self._device, self._dtype):
            if not self._is_frozen:
                # The tasks import Lightning, which an ONNX file need not wait for.
                from lightning_tricks.tasks.prediction_writers import freeze_network

                freeze_network(self._model, batch[0], self._dtype, calls=0)
                self._is_frozen = True
            return list(_moved(self._model.predict_step(batch, 0), "cpu"))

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


def _moved(values: Any, device: torch.device | str) -> Any:
    return apply_to_collection(values, Tensor, Tensor.to, device)
