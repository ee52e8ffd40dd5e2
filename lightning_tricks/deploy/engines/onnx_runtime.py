"""ONNX Runtime, from the extra `[onnx]`."""

import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from lightning_tricks.deploy.engines.graph_engine import Arrays, GraphEngine, Shapes


def imported_onnxruntime() -> Any:
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
    import onnxruntime

    return onnxruntime


def onnx_session(model: str | Path | bytes) -> Any:
    onnxruntime = imported_onnxruntime()
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    return onnxruntime.InferenceSession(model, options, ["CPUExecutionProvider"])


class ONNXRuntime(GraphEngine):
    name = "onnxruntime"

    def load(self, shapes: Shapes | None) -> Callable[[Arrays], Arrays]:
        session = onnx_session(self.content)
        names = [given.name for given in session.get_inputs()]
        return lambda arrays: session.run(None, dict(zip(names, arrays, strict=True)))
