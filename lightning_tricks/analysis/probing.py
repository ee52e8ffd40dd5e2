"""How well a linear classifier reads the labels off a layer (arXiv 1610.01644)."""

from collections.abc import Iterable, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from lightning_tricks.analysis.logistic import fit_linear
from lightning_tricks.core.names import Patterns, match_names
from lightning_tricks.core.preserve import preserved_buffers_and_modes

Batches = Iterable[Sequence[Tensor]]


def linear_accuracy(train: Sequence[Tensor], test: Sequence[Tensor]) -> float:
    """Fit on one pair of features and labels, and score on another."""
    with torch.autocast("cpu", enabled=False):
        predicted = fit_linear(train[0], train[1])(test[0].float().cpu()).argmax(1)
    return float((predicted == test[1].cpu()).float().mean())


@torch.no_grad()
def layer_features(
    network: nn.Module, layers: Patterns, batches: Batches, limit: int
) -> tuple[dict[str, Tensor], Tensor]:
    """Return the outputs of some layers, averaged over positions, for about `limit` samples."""
    modules, device = dict(network.named_modules()), next(network.parameters()).device
    parts: dict[str, list[Tensor]] = {name: [] for name in match_names(modules, layers, "module")}
    labels: list[Tensor] = []

    def keep(name: str, module: nn.Module, args: Any, output: Tensor) -> None:
        if len(parts[name]) == len(labels):
            positions = {2: (), 3: (1,)}.get(output.ndim, tuple(range(2, output.ndim)))
            parts[name].append(
                (output.float().mean(positions) if positions else output.clone()).cpu()
            )

    with preserved_buffers_and_modes(network), ExitStack() as hooks:
        network.eval()
        for name in parts:
            hooks.enter_context(modules[name].register_forward_hook(partial(keep, name)))
        for inputs, targets, *_ in batches:
            network(inputs.to(device))
            labels.append(targets)
            if sum(map(len, labels)) >= limit:
                break
    return {name: torch.cat(own) for name, own in parts.items() if own}, torch.cat(labels)


def linear_probe(
    network: nn.Module, layers: Patterns, train: Batches, test: Batches, limit: int = 10_000
) -> dict[str, float]:
    """Return, for each layer that matches, the test accuracy of a linear classifier on it."""
    (known, labels), (held, truth) = (
        layer_features(network, layers, b, limit) for b in (train, test)
    )
    return {name: linear_accuracy((known[name], labels), (held[name], truth)) for name in known}
