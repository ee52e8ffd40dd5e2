"""Measuring and calibrating the gates of any network that has them."""

from collections.abc import Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from lightning_tricks.core.preserve import preserved_buffers_and_modes
from lightning_tricks.layers.gating import Gate, GatedBlock, find_gates, threshold_for_rate


def calibrate_gates(network: nn.Module, images: Tensor, rate: float | Sequence[float]) -> Tensor:
    """Set the thresholds so that deterministic inference on `images` executes at `rate`.

    A list sets each gate's rate. One number sets their mean: the gates keep the ranking that they
    learned, and all their odds move by one factor. Returns the rates that sampling gives.
    """
    learned = _set_thresholds(network, images, None)
    if isinstance(rate, Sequence):
        _set_thresholds(network, images, list(rate))
        return learned
    forced = torch.stack([gate.always_open for gate in find_gates(network).values()]).cpu()
    shifts = torch.linspace(-30, 30, 6001)[:, None]
    candidates = torch.where(forced, 1.0, (learned.logit(eps=1e-6) + shifts).sigmoid())
    _set_thresholds(
        network, images, candidates[(candidates.mean(1) - rate).abs().argmin()].tolist()
    )
    return learned


@torch.no_grad()
def _set_thresholds(network: nn.Module, images: Tensor, rates: list[float] | None) -> Tensor:
    """Fit each gate just before it runs, since its input depends on the earlier decisions."""
    gates = list(find_gates(network).values())
    sampled, thresholds = torch.ones(len(gates)), {}

    def fit(index: int, gate: Gate, args: tuple[Tensor]) -> None:
        log_odds = gate.log_odds(*args)
        sampled[index] = log_odds.sigmoid().mean()
        rate = float(sampled[index]) if rates is None else rates[index]
        thresholds[gate] = threshold_for_rate(log_odds, rate)
        gate.threshold.copy_(thresholds[gate])

    with preserved_buffers_and_modes(network), ExitStack() as undo:
        for index, gate in enumerate(gates):
            undo.enter_context(gate.register_forward_pre_hook(partial(fit, index)))
            undo.callback(setattr, gate, "inference", gate.inference)
            gate.inference = "deterministic"
        network.eval()(images)
    for gate, threshold in thresholds.items():
        gate.threshold.copy_(torch.where(threshold.isfinite(), threshold, gate.threshold))
    return sampled


@torch.no_grad()
def count_flops(network: nn.Module, image: Tensor) -> tuple[int, Tensor]:
    """Return the FLOPs of one CHW image that are always spent, and those of each gated branch.

    A multiply-add of a convolution or linear layer counts as two, and nothing else counts.
    """
    flops: dict[nn.Module, int] = {}

    def count(layer: Any, args: Any, output: Tensor) -> None:
        flops[layer] = flops.get(layer, 0) + 2 * output.numel() * layer.weight[0].numel()

    with preserved_buffers_and_modes(network), ExitStack() as undo:
        for module in network.modules():
            if isinstance(module, nn.Conv2d | nn.Linear):
                undo.enter_context(module.register_forward_hook(count))
            elif isinstance(module, Gate):
                undo.callback(setattr, module, "inference", module.inference)
                module.inference = "deterministic"
                module.always_open.fill_(True)
        network.eval()(image[None])
    blocks = [module for module in network.modules() if isinstance(module, GatedBlock)]
    gated = [sum(flops.get(layer, 0) for layer in block.branch.modules()) for block in blocks]
    return sum(flops.values()) - sum(gated), torch.tensor(
        gated, dtype=torch.float32, device=image.device
    )
