"""Combining the predictions of several models."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from lightning_tricks.optim.output_kinds import Reading
from lightning_tricks.optim.outputs import main_tensor, map_outputs


def _shares(members: Tensor, weights: Tensor | None) -> Tensor:
    """Return each member's weight, shaped to multiply `members`."""
    if weights is None:
        weights = members.new_full((len(members),), 1 / len(members))
    return weights.to(members).view(-1, *[1] * (members.ndim - 1))


def _precise(values: Tensor) -> Tensor:
    return values.to(torch.promote_types(values.dtype, torch.float32))


def mix_log_probabilities(members: Tensor, weights: Tensor | None = None) -> Tensor:
    """Return log Σ weightₘ · pₘ from log-probabilities stacked along the first axis."""
    return (members + _shares(members, weights).log()).logsumexp(0)


def mean_and_spread(members: Any, weights: Tensor | None = None) -> tuple[Any, Any]:
    """Return the mean and the standard deviation of stacked outputs, each shaped like one output.

    The deviation is that of the members themselves, without Bessel's correction.
    """

    def spread(values: Tensor) -> Tensor:
        return _mean((values - _mean(values, weights)).square(), weights).sqrt()

    mean = map_outputs(members, lambda values: _mean(values, weights))
    return mean, map_outputs(members, spread)


def _mean(members: Tensor, weights: Tensor | None) -> Tensor:
    members = _precise(members)
    return (members * _shares(members, weights)).sum(0)


def combine(members: Any, reading: Reading, weights: Tensor | None = None) -> Any:
    """Return an ensemble's output, which is of the kind of its members' stacked outputs.

    Logits become those of the mean probability, and anything else its mean.
    """
    if reading.kind == "values":
        return map_outputs(members, lambda values: _mean(values, weights))
    scores = _precise(main_tensor(members))
    if reading.kind == "logits":
        return mix_log_probabilities(scores.log_softmax(reading.class_axis), weights)
    if reading.kind == "binary_logits":
        positive = mix_log_probabilities(F.logsigmoid(scores), weights)
        return positive - mix_log_probabilities(F.logsigmoid(-scores), weights)
    return _mean(scores, weights)


def mean_prediction(members: Any, reading: Reading, weights: Tensor | None = None) -> Any:
    """Return the mean probabilities of stacked outputs, or the mean of plain values."""
    combined = combine(members, reading, weights)
    if reading.kind == "logits":
        return combined.exp()
    return combined.sigmoid() if reading.kind == "binary_logits" else combined


def class_log_probabilities(members: Any, reading: Reading) -> Tensor:
    """Return log-probabilities with the classes last. One logit or probability gives two."""
    if reading.kind == "values":
        raise ValueError("Outputs of kind 'values' have no probabilities.")
    scores = _precise(main_tensor(members))
    if reading.kind == "binary_logits":
        return F.logsigmoid(torch.stack([-scores, scores], -1))
    if reading.kind == "logits":
        return scores.movedim(reading.class_axis, -1).log_softmax(-1)
    if scores.ndim == 2 or scores.shape[reading.class_axis] == 1:
        return torch.stack([1 - scores, scores], -1).log()
    return scores.movedim(reading.class_axis, -1).log()


def fit_mixture_weights(members: Tensor, labels: Tensor, steps: int = 500) -> Tensor:
    """Return the weights that minimise the mixture's negative log-likelihood.

    `members` holds log-probabilities shaped (members, samples, classes). The problem is convex,
    and each step of expectation maximisation improves on equal weights.
    """
    # On the CPU, since not every device has float64.
    likelihoods = members[:, torch.arange(len(labels)), labels].cpu().double().softmax(0)
    weights = likelihoods.new_full((len(members),), 1 / len(members))
    for _ in range(steps):
        weights = weights * (likelihoods / (weights @ likelihoods)).mean(1)
    return weights.to(members.dtype).to(members.device)
