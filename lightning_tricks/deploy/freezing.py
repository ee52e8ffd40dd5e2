"""Making a network's fastest equivalent for inference."""

from collections.abc import Iterable, Sequence
from contextlib import suppress
from importlib.util import find_spec
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from lightning_tricks.core.hardware import autocast, fastest_dtype
from lightning_tricks.core.preserve import preserved_buffers_and_modes, preserved_rng
from lightning_tricks.core.tf32 import without_tf32
from lightning_tricks.deploy.engines.onnx_runtime import ONNXRuntime
from lightning_tricks.deploy.engines.open_vino import OpenVINO
from lightning_tricks.deploy.folding import fold
from lightning_tricks.deploy.frozen import Batches, Frozen
from lightning_tricks.deploy.measuring import allowed_error, relative_error, seconds_of
from lightning_tricks.layers import HashedLinear
from lightning_tricks.layers.gating import find_gates

# Making a graph, and compiling, take about this long. Either saves about this share of a call.
GRAPH_SECONDS = 10
COMPILE_SECONDS = 40
USUAL_SAVING = 0.25
CHECKED_ROWS = 8
MAX_CALIBRATION_ROWS = 512


def freeze(
    network: nn.Module,
    *example_inputs: Any,
    dtype: torch.dtype | None = None,
    calls: float = 30_000,
    calibration: Iterable[Any] | None = None,
) -> Frozen:
    """Return the fastest equivalent of a network in evaluation mode. The original is untouched.

    Weight standardisation, spectral norm, BatchNorm and constant gains are folded. Half precision
    and channels-last are used where the hardware gains and the outputs on the examples stay close.

    Args:
        network: Any module, on the device on which it is to run.
        example_inputs: Typical arguments. Other batch sizes work too.
        dtype: The precision to try first; by default the fastest. The other is the network's own.
        calls: How often it will be called. Other engines are timed, and the fastest is kept, if
            that would repay the time; 0 is never.
        calibration: Batches of real inputs, a few hundred rows in all. With them the convolutions
            run in int8, which is **not** equivalent: score the result on validation data.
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
            error = relative_error(outputs_of(frozen), expected)
        if error <= allowed_error(precision):
            break
    else:
        raise RuntimeError(f"The frozen network is off by {error:.2g} of the outputs' spread.")

    with preserved_rng(first.device):
        if calibration is not None:
            _quantize(frozen, network, first, example_inputs, calibration)
        # No graph can hold the tables of hashing.
        elif calls > 10 and not any(isinstance(m, HashedLinear) for m in network.modules()):
            _choose_engine(frozen, network, first, example_inputs, calls)
    return frozen


def _quantize(
    frozen: Frozen,
    network: nn.Module,
    first: Tensor,
    inputs: Sequence[Any],
    calibration: Iterable[Any],
) -> None:
    if not _can_be_a_graph(first, inputs):
        raise ValueError(
            "int8 needs the extra [onnx], a float32 network on the CPU, and inputs that are "
            "tensors with a row for each sample."
        )
    frozen.quantize(inputs, network, _calibration_batches(calibration, inputs))
    print(
        f"int8 moves the outputs by {frozen.int8_error:.1%} of their spread, on the first "
        "calibration batch. Score it on validation data."
    )


def _choose_engine(
    frozen: Frozen, network: nn.Module, first: Tensor, inputs: Sequence[Any], calls: float
) -> None:
    saving = calls * USUAL_SAVING * seconds_of(lambda: frozen(*inputs), 2 if calls > 100 else 1)
    if saving > GRAPH_SECONDS and _can_be_a_graph(first, inputs):
        frozen.try_graph_engines(inputs, network)
    # Compiled code runs every gated block, and has not been worth its wait where OpenVINO won.
    if saving > COMPILE_SECONDS and frozen.engine != OpenVINO.name and not find_gates(network):
        frozen.try_compiling(inputs)


def _can_be_a_graph(first: Tensor, inputs: Sequence[Any]) -> bool:
    are_rows = all(isinstance(x, Tensor) and x.ndim and len(x) == len(inputs[0]) for x in inputs)
    has_tools = ONNXRuntime.is_installed() and find_spec("onnxscript") is not None
    return first.is_cpu and first.dtype == torch.float32 and are_rows and has_tools


def _calibration_batches(calibration: Iterable[Any], inputs: Sequence[Any]) -> Batches:
    """Take the network's inputs off the front of each batch, so that a loader's labels may stay."""
    batches = []
    rows = 0
    for batch in calibration:
        tensors = [batch] if isinstance(batch, Tensor) else list(batch)[: len(inputs)]
        found = [(x.shape[1:], x.dtype) if isinstance(x, Tensor) else type(x) for x in tensors]
        wanted = [(x.shape[1:], x.dtype) for x in inputs]
        if found != wanted:
            raise ValueError(f"calibration must yield batches with rows of {wanted}, not {found}.")
        batches.append(tensors)
        rows += len(tensors[0])
        if rows >= MAX_CALIBRATION_ROWS:
            break
    if not batches:
        raise ValueError("calibration has no batches.")
    return batches
