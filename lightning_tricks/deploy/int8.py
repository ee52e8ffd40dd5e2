"""Quantising an ONNX graph's convolutions to int8, with ranges measured on real inputs."""

import logging
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
from torch import Tensor, nn

from lightning_tricks.deploy.engines.onnx_runtime import imported_onnxruntime
from lightning_tricks.layers import Gate

#: Rows that are measured at once. The calibrator holds every activation of them.
ROWS_AT_ONCE = 4
WEIGHTED = "Conv", "Gemm", "MatMul"


def quantized(model: Any, batches: Iterable[Sequence[Tensor]]) -> Any:
    """Return an `onnx.ModelProto` in the QDQ format, with a scale for each filter.

    Args:
        model: The float graph.
        batches: Values for all of the graph's inputs, a few hundred rows in all.
    """
    imported_onnxruntime()
    import onnx
    from onnxruntime import quantization

    inner, last = _convolutions(model.graph)
    if not inner:
        raise ValueError("int8 is for the convolutions within a network, and this one has none.")
    feeds = _feeds([given.name for given in model.graph.input], batches)

    class Reader(quantization.CalibrationDataReader):
        def get_next(self) -> dict[str, Any] | None:
            return next(feeds, None)

    with tempfile.TemporaryDirectory() as folder, _quiet():
        source = Path(folder, "float.onnx")
        target = Path(folder, "int8.onnx")
        onnx.save(model, source)
        quantization.quantize_static(
            source,
            target,
            Reader(),
            op_types_to_quantize=["Conv", "Relu", "MaxPool"],
            nodes_to_exclude=last,
            per_channel=True,
            # Without VNNI, x86 sums pairs of products in 16 bits, which 8-bit weights overflow.
            reduce_range=True,
            activation_type=quantization.QuantType.QUInt8,
        )
        return onnx.load(target)


def refuse_gates(network: nn.Module) -> None:
    if any(isinstance(layer, Gate) for layer in network.modules()):
        raise ValueError("A gated network cannot be int8: rounding would change its decisions.")


def _convolutions(graph: Any) -> tuple[list[str], list[str]]:
    """Name those that feed another weighted layer, and the last ones, whose logits stay float."""
    feed_a_layer: set[str] = set()
    inner: list[str] = []
    last: list[str] = []
    for node in reversed(graph.node):
        is_upstream = not feed_a_layer.isdisjoint(node.output)
        if node.op_type == "Conv":
            (inner if is_upstream else last).append(node.name)
        # A shape says nothing of the values.
        if (is_upstream and node.op_type != "Shape") or node.op_type in WEIGHTED:
            feed_a_layer.update(node.input)
    return inner, last


def _feeds(names: Sequence[str], batches: Iterable[Sequence[Tensor]]) -> Iterator[dict[str, Any]]:
    for batch in batches:
        for rows in zip(*(tensor.split(ROWS_AT_ONCE) for tensor in batch), strict=True):
            arrays = [tensor.detach().cpu().contiguous().numpy() for tensor in rows]
            yield dict(zip(names, arrays, strict=True))


@contextmanager
def _quiet() -> Iterator[None]:
    """The quantiser advises on the root logger, and divides the ranges of pads that it omits."""
    level = logging.root.manager.disable
    logging.disable(logging.WARNING)
    try:
        with np.errstate(invalid="ignore"):
            yield
    finally:
        logging.disable(level)
