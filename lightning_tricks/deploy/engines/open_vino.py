"""OpenVINO, from the extra `[openvino]`."""

import sys
from collections.abc import Callable
from functools import cache
from threading import Lock
from typing import Any

import torch

from lightning_tricks.deploy.engines.graph_engine import Arrays, GraphEngine, Shapes

TELEMETRY = "openvino_telemetry"


def imported_openvino() -> Any:
    """Import it without its telemetry, which would report the import to a host."""
    # OpenVINO falls back on a stub when that package cannot be imported.
    modules: dict[str, Any] = sys.modules
    modules.setdefault(TELEMETRY, None)
    try:
        import openvino
    finally:
        if modules[TELEMETRY] is None:
            del modules[TELEMETRY]
    return openvino


@cache
def _core() -> Any:
    # Each core installs a stack for signals. Freeing several can leave a dead one in place, and
    # the next Ctrl+C then crashes the process.
    return imported_openvino().Core()


class OpenVINO(GraphEngine):
    name = "openvino"
    specialises = True

    def load(self, shapes: Shapes | None) -> Callable[[Arrays], Arrays]:
        core = _core()
        model = core.read_model(self.content)
        if shapes:
            model.reshape({index: list(shape) for index, shape in enumerate(shapes)})
        settings = {
            "PERFORMANCE_HINT": "LATENCY",
            "INFERENCE_PRECISION_HINT": "bf16" if self.dtype == torch.bfloat16 else "f32",
            "INFERENCE_NUM_THREADS": torch.get_num_threads(),
        }
        request = core.compile_model(model, "CPU", settings).create_infer_request()
        # A request serves one call at a time.
        lock = Lock()

        def run(arrays: Arrays) -> Arrays:
            with lock:
                return request.infer(list(arrays), share_inputs=True).to_tuple()

        return run
