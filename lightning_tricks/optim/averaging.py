"""The maths of weight averaging: SWA (arXiv 1803.05407), EMA and SWAG (arXiv 1902.02476)."""

import math
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

Weights = Mapping[str, Tensor]


def move_towards_(averages: Sequence[Tensor], values: Sequence[Tensor], share: float) -> None:
    """Set average += share · (value − average), in the average's precision and on its device.

    A share of 1/n keeps the mean of n values, and a share of 1 − decay an exponential average.
    """
    alike: tuple[list[Tensor], list[Tensor]] = [], []
    for average, value in zip(averages, values, strict=True):
        if value.dtype == average.dtype and value.device == average.device:
            alike[0].append(average)
            alike[1].append(value)
        else:
            # One at a time, so that the converted values never make up another whole copy.
            average.lerp_(value.to(average), share)
    if alike[0]:
        torch._foreach_lerp_(*alike, share)


def warmed_up_decay(decay: float, count: int) -> float:
    """Return min(decay, (1 + n) / (10 + n)) for an average that holds n values so far.

    >>> warmed_up_decay(0.999, 2)
    0.25
    """
    return min(decay, (1 + count) / (10 + count))


def warm_up_length(decay: float) -> float:
    """Return the count from which `warmed_up_decay` is `decay`.

    >>> warm_up_length(0.99)
    890
    """
    return round((10 * decay - 1) / (1 - decay)) if decay < 1 else math.inf


def add_to_variance_(variance: Tensor, deviation: Tensor, count: int) -> None:
    """Update a biased variance by the `count`-th value's deviation from the updated mean.

    This is Welford's form. The mean square minus the squared mean would cancel in float32.
    """
    if count > 1:
        variance.mul_(1 - 1 / count).addcmul_(deviation, deviation, value=1 / (count - 1))


def remove_from_variance_(variance: Tensor, deviation: Tensor, count: int) -> None:
    """Undo `add_to_variance_`."""
    if count > 1:
        variance.addcmul_(deviation, deviation, value=-1 / (count - 1))
        variance.div_(1 - 1 / count).clamp_(min=0)


def sample_swag(
    mean: Weights,
    variance: Weights,
    deviations: Sequence[Weights],
    scale: float | None = None,
    generator: torch.Generator | None = None,
) -> dict[str, Tensor]:
    """Draw from N(mean, scale · (diag(variance) + D Dᵀ / (K − 1))) for K deviations D (eq. 1).

    The scale defaults to ½, since both terms estimate the same covariance, or to 1 without the
    low-rank term. `generator` must be on the CPU.
    """
    if len(deviations) < 2:
        deviations = []
    if scale is None:
        scale = 0.5 if deviations else 1.0
    # All layers share these draws, which is what correlates them.
    mix = torch.randn(len(deviations), generator=generator).tolist()
    sample = {}
    for name, spread in variance.items():
        noise = torch.randn(spread.shape, generator=generator).to(spread) * spread.sqrt()
        for draw, deviation in zip(mix, deviations, strict=True):
            noise.add_(deviation[name], alpha=draw / (len(deviations) - 1) ** 0.5)
        sample[name] = mean[name].to(noise) + scale**0.5 * noise
    return sample
