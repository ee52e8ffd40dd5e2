"""Making a run's graph int8, and measuring what that costs."""

from collections.abc import Iterator
from typing import Any

from lightning.pytorch.utilities import rank_zero_info
from torch import Tensor

from lightning_tricks.core.preserve import shadowed
from lightning_tricks.deploy.engines.onnx_runtime import ONNXRuntime
from lightning_tricks.deploy.exported import Exported
from lightning_tricks.deploy.int8 import quantized, refuse_gates
from lightning_tricks.runs.quiet_validation import validate_quietly

CALIBRATION_IMAGES = 128


def require_quantizable(model: Any, data: Any, exported: Exported) -> None:
    if exported.forward_through is None:
        raise ValueError(
            f"--int8 is for a classifier or a detector, not a {type(model).__name__}. In Python, "
            "freeze(network, inputs, calibration=batches) takes any network."
        )
    refuse_gates(exported.network)
    if not (hasattr(data, "unaugmented_batches") and data.has_split("val")):
        raise ValueError(
            "--int8 needs the run's data: training images for the ranges, and validation images "
            "to measure the loss."
        )


def measured_int8(model: Any, data: Any, exported: Exported, graph: Any) -> Any:
    """Return the quantised graph. Its score beside the float one's is printed and noted."""
    assert exported.forward_through
    graph = quantized(graph, _calibration(data))
    before = _score(model, data)
    with shadowed(model, forward=exported.forward_through(ONNXRuntime(graph.SerializeToString()))):
        after = _score(model, data)
    images = len(data.dataset("val"))
    exported.metadata["int8"] = {"metric": model.monitor, "float": before, "int8": after}
    rank_zero_info(
        f"In int8, {model.monitor} is {after:.4f} where it was {before:.4f}, on {images:,} images."
    )
    return graph


def _calibration(data: Any) -> Iterator[list[Tensor]]:
    for images, _ in data.unaugmented_batches(CALIBRATION_IMAGES):
        yield [images]


def _score(model: Any, data: Any) -> float:
    return validate_quietly(model, data, "32-true")[model.monitor]
