"""A folded network, and the engine that runs it."""

from collections.abc import Callable, Sequence
from contextlib import redirect_stderr, suppress
from dataclasses import dataclass
from functools import partial
from io import StringIO
from itertools import chain
from typing import Any

import torch
from lightning_utilities import apply_to_collection
from torch import Tensor, nn
from torch.utils._pytree import tree_structure, tree_unflatten

from lightning_tricks.core.hardware import autocast
from lightning_tricks.deploy.engines import inductor
from lightning_tricks.deploy.engines.graph_engine import GraphEngine
from lightning_tricks.deploy.engines.onnx_runtime import ONNXRuntime
from lightning_tricks.deploy.engines.open_vino import OpenVINO
from lightning_tricks.deploy.int8 import quantized, refuse_gates
from lightning_tricks.deploy.measuring import allowed_error, relative_error, seconds_of
from lightning_tricks.deploy.onnx_files import EXAMPLES, checked_graph
from lightning_tricks.layers.gating import find_gates
from lightning_tricks.layers.resampling import UpsamplingConv2d

GRAPH_ENGINES = OpenVINO, ONNXRuntime
Batches = Sequence[Sequence[Tensor]]
MATRIX_LAYERS = nn.Conv2d, nn.ConvTranspose2d, UpsamplingConv2d, nn.Linear


class Frozen(nn.Module):
    """What `freeze` returns. It takes the original's inputs by position, and shows its attributes.

    Attributes:
        network: The folded copy.
        compute_dtype: The precision of its products. Outputs are in the original's.
        compiled: Whether inputs shaped like the examples run compiled. Others never compile.
        int8_error: How far int8 moves the outputs, as a share of their spread; None in float.
    """

    def __init__(self, network: nn.Module, dtype: torch.dtype, channels_last: bool) -> None:
        super().__init__()
        first = next(chain(network.parameters(), network.buffers(), [torch.zeros(())]))
        self.network, self.compute_dtype, self.channels_last = network, dtype, channels_last
        self._device, self._output_dtype = first.device, first.dtype
        self._compiled: dict[Any, Callable[..., Any]] = {}
        self._route: _Route | None = None
        self._routed: Any = None
        self.int8_error: float | None = None
        # A gate tells samples apart by less than half precision resolves.
        exact = {m for gate in find_gates(network).values() for m in gate.modules()}
        layers: list[Any] = list(network.modules())
        for layer in layers:
            if type(layer) in MATRIX_LAYERS and layer not in exact:
                layout = (
                    torch.channels_last
                    if channels_last and layer.weight.ndim == 4
                    else torch.contiguous_format
                )
                layer.to(dtype).weight.data = layer.weight.contiguous(memory_format=layout)
        self.training = False

    def __getattr__(self, name: str) -> Any:
        with suppress(AttributeError):
            return super().__getattr__(name)
        if name == "network" or name.startswith("_"):
            raise AttributeError(name)
        return getattr(self.network, name)

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_compiled": {}}

    @property
    def compiled(self) -> bool:
        return bool(self._compiled)

    @property
    def engine(self) -> str:
        """What runs inputs like the examples: `torch`, `inductor`, `onnxruntime` or `openvino`."""
        if self._route:
            return self._route.engine.name
        return "inductor" if self._compiled else "torch"

    def train(self, mode: bool = True) -> "Frozen":
        """Stay in evaluation mode."""
        return self

    def _laid_out(self, value: Any) -> Any:
        if self.channels_last and isinstance(value, Tensor) and value.ndim == 4:
            return value.contiguous(memory_format=torch.channels_last)
        return value

    def forward(self, *inputs: Any) -> Any:
        if self._route and self.int8_error is not None:
            if _signature([x[:1] for x in inputs]) != self._routed:
                raise ValueError(
                    "In int8, only the batch size may differ from the examples'. Their other sizes "
                    "and their dtype must stay."
                )
            return self._route(*inputs)
        if self._route and _signature(inputs) == self._routed:
            return self._route(*inputs)
        return self._run(self._compiled.get(_signature(inputs), self.network), inputs)

    def _run(self, network: Callable[..., Any], inputs: Sequence[Any]) -> Any:
        # Compiled code holds for one grad mode, and callers differ in theirs.
        with torch.inference_mode(), autocast(self._device, self.compute_dtype):
            outputs = network(*map(self._laid_out, inputs))
        return apply_to_collection(
            outputs,
            Tensor,
            lambda x: x.to(self._output_dtype if x.is_floating_point() else x.dtype, copy=True),
        )

    def try_graph_engines(self, inputs: Sequence[Tensor], original: nn.Module) -> None:
        """Keep the fastest engine for such inputs, if one beats torch and agrees with it."""
        try:
            content = _graph_of(original, inputs).SerializeToString()
        except ValueError:
            return
        expected = self(*inputs)
        least = seconds_of(lambda: self(*inputs))
        for engine in self._engines(content):
            route = _Route(engine, tree_structure(expected))
            with suppress(Exception):
                error = relative_error(route(*inputs), expected)
                seconds = seconds_of(partial(route, *inputs))
                if error <= allowed_error(self.compute_dtype) and seconds < least:
                    least = seconds
                    self._route = route
        self._routed = _signature(inputs)

    def quantize(self, inputs: Sequence[Tensor], original: nn.Module, batches: Batches) -> None:
        """Run in int8 from now on, in the fastest engine, and measure the error."""
        refuse_gates(original)
        content = quantized(_graph_of(original, inputs), batches).SerializeToString()
        structure = tree_structure(self(*inputs))
        routes = [_Route(engine, structure) for engine in self._engines(content)]
        for route in routes:
            route(*inputs)
        route = min(routes, key=lambda each: seconds_of(partial(each, *inputs)))
        self.int8_error = relative_error(route(*batches[0]), self(*batches[0]))
        if not self.int8_error < 1:
            raise RuntimeError("int8 leaves nothing of this network's outputs.")
        self._route = route
        self._routed = _signature([x[:1] for x in inputs])

    def _engines(self, content: bytes) -> list[GraphEngine]:
        # An engine's half precision would reach the gates too.
        dtype = torch.float32 if find_gates(self.network) else self.compute_dtype
        return [kind(content, dtype) for kind in GRAPH_ENGINES if kind.is_installed()]

    def try_compiling(self, inputs: Sequence[Any]) -> None:
        """Keep compiled code for such inputs, if there is a compiler and the code is faster."""
        run = inductor.compiled(self.network)
        try:
            outputs = self._run(run, inputs)
        except Exception:
            return
        present = seconds_of(lambda: self(*inputs))
        is_faster = seconds_of(lambda: self._run(run, inputs)) < present
        error = relative_error(outputs, self(*inputs))
        if is_faster and error <= allowed_error(self.compute_dtype):
            self._compiled[_signature(inputs)] = run
            self._route = None


@dataclass(frozen=True)
class _Route:
    """An engine whose outputs are nested as the network's."""

    engine: GraphEngine
    structure: Any

    def __call__(self, *inputs: Tensor) -> Any:
        return tree_unflatten(self.engine(*inputs), self.structure)


def _graph_of(network: nn.Module, inputs: Sequence[Tensor]) -> Any:
    named = {f"input_{index}": x[:EXAMPLES] for index, x in enumerate(inputs)}
    try:
        # The exporter prints pages of graphs when it fails.
        with (
            autocast(torch.device("cpu"), torch.float32),
            torch.inference_mode(False),
            redirect_stderr(StringIO()),
        ):
            return checked_graph(network, {name: x.clone() for name, x in named.items()})
    except Exception as error:  # The exporter's errors have no common class.
        raise ValueError(
            "The network cannot be traced to ONNX with a free batch size. Its forward must not "
            "branch on values, loop over samples, or use len(x) in place of x.shape[0]."
        ) from error


def _signature(inputs: Sequence[Any]) -> Any:
    return tuple((x.shape, x.dtype) if isinstance(x, Tensor) else repr(x) for x in inputs)
