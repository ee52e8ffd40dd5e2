"""Telling whether a module's weights are still numbers."""

from collections.abc import Collection, Iterator

import torch
from torch import Tensor, nn

from lightning_tricks.core import shards


def _weights(module: nn.Module) -> Iterator[tuple[str, Tensor]]:
    statistics = [
        (name, buffer)
        for name, buffer in module.named_buffers()
        if name.endswith(("running_mean", "running_var"))
    ]
    for name, tensor in [*module.named_parameters(), *statistics]:
        if not (nn.parameter.is_lazy(tensor) or tensor.is_meta) and tensor.is_floating_point():
            yield name, shards.local(tensor)


def finite_names(module: nn.Module) -> set[str]:
    """Name the weights that are finite. A CRF's transitions, say, are infinite by design."""
    return {name for name, is_finite, _ in _examined(module) if is_finite}


def first_non_finite(module: nn.Module, must_be_finite: Collection[str] = ()) -> str | None:
    """Name a parameter or running statistic that holds NaN, or an infinity where it may not."""
    for name, is_finite, has_nan in _examined(module):
        if has_nan or (name in must_be_finite and not is_finite):
            return name
    return None


def _examined(module: nn.Module) -> list[tuple[str, bool, bool]]:
    """Tell of each weight whether it is finite and whether it has NaN, with one wait."""
    weights = {name: tensor for name, tensor in _weights(module) if tensor.numel()}
    if not weights:
        return []
    device = next(iter(weights.values())).device
    # The extremes show both, without a mask as large as the tensor.
    ends = [torch.stack(tensor.aminmax()).float().to(device) for tensor in weights.values()]
    extremes = torch.stack(ends).cpu()
    finite = extremes.isfinite().all(1).tolist()
    return list(zip(weights, finite, extremes.isnan().any(1).tolist(), strict=True))
