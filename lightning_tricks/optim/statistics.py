"""Buffers that follow from the weights, and so are wrong for an average until they are redone."""

from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.utils import parametrize

from lightning_tricks.core.shards import whole
from lightning_tricks.layers.spectral_norm import SpectralNorm

RUNNING_STATISTICS = ("running_mean", "running_var")
MAX_POWER_STEPS = 500


def derived_buffers(module: nn.Module) -> dict[str, Tensor]:
    """Return a module's own running statistics and spectral-norm vectors."""
    if isinstance(module, SpectralNorm):
        return {"u": module.u}
    buffers = dict(module.named_buffers(recurse=False))
    pairs = [(name, name[:-1] + "v") for name in buffers if name.endswith("_u")]
    spectral = [
        name
        for u, v in pairs
        if v in buffers and hasattr(module, u[:-2] + "_orig" if u != "_u" else "n_power_iterations")
        for name in (u, v)
    ]
    return {name: buffers[name] for name in (*RUNNING_STATISTICS, *spectral) if name in buffers}


def tracks_statistics(module: nn.Module) -> bool:
    """Tell whether a module is a BatchNorm, or a kin of it, with running statistics."""
    return hasattr(module, "momentum") and getattr(module, "running_mean", None) is not None


@contextmanager
def recomputed_statistics(layers: Iterable[Any], across_ranks: bool = False) -> Iterator[set[Any]]:
    """Set each layer's running statistics to their mean over the batches that pass within.

    Batches are weighted by their size, as in the SWA authors' code, and summed in float32 or
    better. A layer that no batch reaches keeps its statistics. The yielded set collects the
    layers as they run.
    """
    layers = list(layers)
    before = {layer: torch.stack([layer.running_mean, layer.running_var]) for layer in layers}
    sums = {
        layer: torch.zeros_like(old, dtype=torch.promote_types(old.dtype, torch.float32))
        for layer, old in before.items()
    }
    counts = dict.fromkeys(layers, 0)
    reached: set[Any] = set()

    def forget_earlier_batches(layer: Any, args: Any) -> None:
        # At a momentum of 1 the running statistics are those of the last batch. A step may set
        # it to 0 for a pass that is not to count, as sharpness-aware minimisation does.
        if layer.momentum != 0:
            layer.momentum = 1.0

    def accumulate(layer: Any, args: Any, output: Tensor) -> None:
        if layer.training and layer.momentum != 0:
            reached.add(layer)
            counts[layer] += len(output)
            sums[layer].add_(
                torch.stack([layer.running_mean, layer.running_var]), alpha=len(output)
            )

    with ExitStack() as undo:
        for layer in layers:
            undo.callback(setattr, layer, "momentum", layer.momentum)
            undo.enter_context(layer.register_forward_hook(accumulate))
            undo.enter_context(layer.register_forward_pre_hook(forget_earlier_batches))
            layer.momentum = 1.0
        yield reached

    for layer, total in sums.items():
        count = total.new_tensor(counts[layer])
        if across_ranks:
            dist.all_reduce(total)
            dist.all_reduce(count)
        mean, variance = torch.where(count > 0, total / count, before[layer])
        layer.running_mean.copy_(mean)
        layer.running_var.copy_(variance)


@torch.no_grad()
def refit_spectral_norms(modules: Iterable[Any]) -> None:
    """Make the vectors of our spectral norm, and of torch's two, the top singular ones."""
    for module in modules:
        if isinstance(module, SpectralNorm):
            _power_iterate(module.weight, module.u)
        if isinstance(module, parametrize.ParametrizationList):
            steps: list[Any] = list(module)
            for index, step in enumerate(steps):
                if "_u" in derived_buffers(step):
                    weight: Any = tuple(module.parameters(recurse=False))
                    for earlier in steps[:index]:
                        weight = (earlier(*weight),)
                    _power_iterate(weight[0].movedim(step.dim, 0), step._u, step._v)
        for name in derived_buffers(module):
            if name.endswith("_u") and (base := name.removesuffix("_u")):
                weight, u, v = (getattr(module, f"{base}_{end}") for end in ("orig", "u", "v"))
                usual = int(getattr(module, "transposed", False))
                axis = usual if weight.shape[usual] == len(u) else weight.shape.index(len(u))
                _power_iterate(weight.movedim(axis, 0), u, v)


def _power_iterate(weight: Tensor, u: Tensor, v: Tensor | None = None) -> None:
    matrix = whole(weight).flatten(1).to(torch.promote_types(weight.dtype, torch.float32))
    left, sigma = u.to(matrix), 0.0
    with torch.autocast(matrix.device.type, enabled=False):
        for step in range(1, MAX_POWER_STEPS + 1):
            right = F.normalize(left @ matrix, dim=0)
            image = matrix @ right
            left = F.normalize(image, dim=0)
            if step % 10 == 0:
                sigma, previous = float(image.norm()), sigma
                if sigma - previous <= 1e-6 * sigma:
                    break
    u.copy_(left)
    if v is not None:
        v.copy_(right)
