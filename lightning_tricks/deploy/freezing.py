"""A network's fastest equivalent for inference."""

import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from itertools import chain
from typing import Any

import torch
from lightning_utilities import apply_to_collection
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from lightning_tricks.core.hardware import autocast, fastest_dtype
from lightning_tricks.core.preserve import preserved_buffers_and_modes, preserved_rng
from lightning_tricks.core.tf32 import without_tf32
from lightning_tricks.deploy.folding import fold
from lightning_tricks.layers import Gate, HashedLinear
from lightning_tricks.layers.resampling import UpsamplingConv2d

# The error that is allowed, as a share of how far the outputs lie from their mean.
EXACT, ROUNDED = 1e-3, 0.04
# Compiling takes about this long, and then saves about this share of each call.
COMPILE_SECONDS, COMPILE_SAVING = 40, 0.25
CHECKED_ROWS = 8
MATRIX_LAYERS = nn.Conv2d, nn.ConvTranspose2d, UpsamplingConv2d, nn.Linear


class Frozen(nn.Module):
    """What `freeze` returns. It takes the original's inputs, and shows its attributes.

    Attributes:
        network: The folded copy.
        compute_dtype: The precision of its products. Outputs are in the original's.
        compiled: Whether inputs shaped like the examples run compiled. Others never compile.
    """

    def __init__(self, network: nn.Module, dtype: torch.dtype, channels_last: bool) -> None:
        super().__init__()
        first = next(chain(network.parameters(), network.buffers(), [torch.zeros(())]))
        self.network, self.compute_dtype, self.channels_last = network, dtype, channels_last
        self._device, self._output_dtype = first.device, first.dtype
        self._compiled: dict[Any, Callable[..., Any]] = {}
        # A gate tells samples apart by less than half precision resolves.
        exact = {m for gate in network.modules() if isinstance(gate, Gate) for m in gate.modules()}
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

    def train(self, mode: bool = True) -> "Frozen":
        """Stay in evaluation mode."""
        return self

    def _laid_out(self, value: Any) -> Any:
        if self.channels_last and isinstance(value, Tensor) and value.ndim == 4:
            return value.contiguous(memory_format=torch.channels_last)
        return value

    def forward(self, *inputs: Any) -> Any:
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

    def try_compiling(self, inputs: Sequence[Any]) -> None:
        """Keep compiled code for such inputs, if there is a compiler and the code is faster."""
        from torch._inductor import config

        network = self.network

        def call(*args: Any) -> Any:
            return network(*args)

        # Freezing takes the weights for constants, so no two networks may share a code object.
        call.__code__ = call.__code__.replace()
        compiled = torch.compile(call, fullgraph=True, dynamic=False)

        def run(*args: Any) -> Any:
            with config.patch(freezing=True):
                return compiled(*(x.clone() if isinstance(x, Tensor) else x for x in args))

        try:
            outputs = self._run(run, inputs)
        except Exception:
            return
        eager, fast = (_seconds(lambda f=f: self._run(f, inputs)) for f in (network, run))  # type: ignore[misc]
        if fast < eager and _error(outputs, self(*inputs)) <= ROUNDED:
            self._compiled[_signature(inputs)] = run


def _signature(inputs: Sequence[Any]) -> Any:
    return tuple((x.shape, x.dtype) if isinstance(x, Tensor) else repr(x) for x in inputs)


def _seconds(call: Callable[[], Any], repeats: int = 3) -> float:
    times = []
    for _ in range(repeats):
        start = time.perf_counter()
        # Reading a value waits for the device.
        apply_to_collection(call(), Tensor, lambda output: output.sum().item())
        times.append(time.perf_counter() - start)
    return min(times)


def _error(outputs: Any, expected: Any) -> float:
    errors = [0.0]
    for ours, theirs in zip(tree_leaves(outputs), tree_leaves(expected), strict=True):
        if isinstance(theirs, Tensor) and theirs.numel():
            if ours.shape != theirs.shape:
                return torch.inf
            ours, theirs = ours.float(), theirs.float()
            scale = (theirs - theirs.mean()).norm() + 1e-3 * theirs.norm() + 1e-12
            errors.append(float(((ours - theirs).norm() / scale).nan_to_num(torch.inf)))
    return max(errors)


def freeze(
    network: nn.Module,
    *example_inputs: Any,
    dtype: torch.dtype | None = None,
    calls: float = 30_000,
) -> Frozen:
    """Return the fastest equivalent of a network in evaluation mode. The original is untouched.

    Weight standardisation, spectral norm, BatchNorm and constant gains are folded. Half precision
    and channels-last are used where the hardware gains and the outputs on the examples stay close.

    Args:
        network: Any module, on the device on which it is to run.
        example_inputs: Typical arguments. Other batch sizes work too.
        dtype: The precision to try first; by default the fastest. The other is the network's own.
        calls: How often it will be called. It is compiled if that would repay the time; 0 is never.
    """
    if not example_inputs:
        raise ValueError("freeze needs example inputs to check its result on.")
    first = next(chain(network.parameters(), [torch.zeros(())]))
    lengths = {len(x) if isinstance(x, Tensor) and x.ndim else None for x in example_inputs}
    some = (
        [x[:CHECKED_ROWS] for x in example_inputs]
        if lengths != {None} and len(lengths) == 1
        else example_inputs
    )

    def outputs_of(module: nn.Module) -> Any:
        # TF32 would round the folded weights in another way, by more than `EXACT` allows.
        with (
            preserved_rng(first.device),
            torch.no_grad(),
            autocast(first.device, torch.float32),
            without_tf32(),
        ):
            return module(*(x.clone() if isinstance(x, Tensor) else x for x in some))

    with preserved_buffers_and_modes(network):
        expected = outputs_of(network.eval())
    if not all(leaf.isfinite().all() for leaf in tree_leaves(expected) if isinstance(leaf, Tensor)):
        raise FloatingPointError("The network's outputs are not finite. Did its training diverge?")
    wanted = dtype or (fastest_dtype(first.device) if first.dtype == torch.float32 else first.dtype)
    # Other people's networks may call `view` on a map, which fails in channels-last layout.
    for precision, channels_last in dict.fromkeys(
        [(wanted, True), (first.dtype, True), (first.dtype, False)]
    ):
        frozen, error = Frozen(fold(network), precision, channels_last), torch.inf
        with suppress(RuntimeError):
            error = _error(outputs_of(frozen), expected)
        if error <= (EXACT if precision.itemsize > 2 else ROUNDED):
            break
    else:
        raise RuntimeError(f"The frozen network is off by {error:.2g} of the outputs' spread.")

    # Gates and hashing choose what to run, which a compiled graph cannot.
    if calls > 10 and not any(isinstance(m, Gate | HashedLinear) for m in network.modules()):
        with preserved_rng(first.device):
            seconds = _seconds(lambda: frozen(*example_inputs), 2 if calls > 100 else 1)
            if calls * seconds * COMPILE_SAVING > COMPILE_SECONDS:
                frozen.try_compiling(example_inputs)
    return frozen
