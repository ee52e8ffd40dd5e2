"""Difference target propagation (Lee et al., arXiv 1412.7525)."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn


def difference_target(below: Tensor, above: Tensor, target: Tensor, inverse: nn.Module) -> Tensor:
    """Return a layer's target from that of the layer above, corrected for the inverse's error."""
    return below + inverse(target) - inverse(above)


def local_losses(
    layers: Sequence[nn.Module],
    inverses: Sequence[nn.Module],
    inputs: Tensor,
    labels: Tensor,
    step: float,
    noise: float,
) -> tuple[Tensor, list[Tensor]]:
    """Return the logits, and one loss for each layer and then for each inverse.

    No loss reaches another's parameters. `inverses[i]` undoes `layers[i + 1]`. The last hidden
    layer's target is a `step` down the gradient of the cross-entropy, through the top layer alone.
    """
    *hidden, top = layers
    outputs = [inputs]
    for layer in hidden:
        outputs.append(layer(outputs[-1].detach()))
    last = outputs[-1].detach()
    logits, slope = _logits_and_slope(top, last, labels)
    losses = [F.cross_entropy(logits, labels)]
    target = last - step * slope
    for index in reversed(range(len(hidden))):
        losses.insert(0, _squared_distance(outputs[index + 1], target))
        if index:
            with torch.no_grad():
                below, above = outputs[index : index + 2]
                target = difference_target(below, above, target, inverses[index - 1])
    for below, layer, inverse in zip(outputs[1:-1], hidden[1:], inverses, strict=True):
        with torch.no_grad():
            above = layer(noisy := below + noise * torch.randn_like(below))
        losses.append(_squared_distance(inverse(above), noisy))
    return logits, losses


def _logits_and_slope(top: nn.Module, last: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
    """Return the logits, and the gradient of their summed cross-entropy at the layer's input."""

    def summed_loss(features: Tensor) -> tuple[Tensor, Tensor]:
        logits = top(features).float()
        return F.cross_entropy(logits, labels, reduction="sum"), logits

    # `autograd.grad` breaks a graph, and `func.grad` refuses a layer that updates a buffer.
    if torch.compiler.is_compiling():
        slope, logits = torch.func.grad(summed_loss, has_aux=True)(last)
    else:
        features = last.detach().requires_grad_()
        loss, logits = summed_loss(features)
        (slope,) = torch.autograd.grad(loss, features, retain_graph=True)
    return logits, slope.detach()


def _squared_distance(first: Tensor, second: Tensor) -> Tensor:
    return (first.float() - second).square().sum() / len(first)
