"""Timing a network, and measuring how far its outputs lie from another's."""

import time
from collections.abc import Callable
from typing import Any

import torch
from lightning_utilities import apply_to_collection
from torch import Tensor
from torch.utils._pytree import tree_leaves

# The error that is allowed, as a share of how far the outputs lie from their mean.
EXACT = 1e-3
ROUNDED = 0.04


def allowed_error(precision: torch.dtype) -> float:
    return EXACT if precision.itemsize > 2 else ROUNDED


def seconds_of(call: Callable[[], Any], repeats: int = 5) -> float:
    times = []
    for _ in range(repeats):
        start = time.perf_counter()
        apply_to_collection(call(), Tensor, _wait_for)
        times.append(time.perf_counter() - start)
    return min(times)


def _wait_for(output: Tensor) -> None:
    # On a CPU, this would wake torch's threads, which then spin beside another engine's.
    if not output.is_cpu:
        output.sum().item()


def relative_error(outputs: Any, expected: Any) -> float:
    errors = [0.0]
    for ours, theirs in zip(tree_leaves(outputs), tree_leaves(expected), strict=True):
        if isinstance(theirs, Tensor) and theirs.numel():
            if ours.shape != theirs.shape:
                return torch.inf
            ours, theirs = ours.float(), theirs.float()
            scale = (theirs - theirs.mean()).norm() + 1e-3 * theirs.norm() + 1e-12
            errors.append(float(((ours - theirs).norm() / scale).nan_to_num(torch.inf)))
    return max(errors)
