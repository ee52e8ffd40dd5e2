"""Choosing among candidates, and judging that choice on samples that had no part in it.

A unit is a sample, or a fold of them where a metric exists only for a whole set.
"""

import math
from typing import NamedTuple

import torch
from scipy import stats
from torch import Tensor

from lightning_tricks.optim.ensembling import fit_mixture_weights, mix_log_probabilities

FOLDS = 10


class Difference(NamedTuple):
    """A mean difference, and its 95% interval."""

    mean: float
    low: float
    high: float


def paired_interval(values: Tensor, base: Tensor, binary: bool = False) -> Difference:
    """Return the mean of `values − base` over the units, with Student's interval.

    Where each unit is right or wrong, half a unit of every outcome is added first (Agresti and
    Min, 2005), so that a few samples without a disagreement do not pass for certainty.
    """
    differences = (values - base).double()
    count = len(differences)
    mean = float(differences.mean())
    if binary:
        wins, losses = (float((differences == side).sum()) + 0.5 for side in (1, -1))
        total = count + 2
        centre = (wins - losses) / total
        reach = 1.96 * math.sqrt(wins + losses - (wins - losses) ** 2 / total) / total
        return Difference(mean, min(mean, centre - reach), max(mean, centre + reach))
    if count < 2:
        return Difference(mean, -math.inf, math.inf)
    reach = float(stats.t.ppf(0.975, count - 1) * differences.std() / math.sqrt(count))
    return Difference(mean, mean - reach, mean + reach)


def fold_masks(units: int) -> list[Tensor]:
    """Deal the units to the folds in turn, so that sorted data is spread evenly."""
    folds = torch.arange(units) % FOLDS
    return [folds == fold for fold in range(min(FOLDS, units))]


def held_out_choice(goodness: Tensor) -> Tensor:
    """Return, for each unit, the candidate that is best on the other folds.

    `goodness` has a row for each candidate and a column for each unit. The first wins a tie.
    """
    chosen = torch.zeros(goodness.shape[1], dtype=torch.long)
    for held in fold_masks(goodness.shape[1]):
        chosen[held] = goodness[:, ~held].double().mean(1).argmax()
    return chosen


def gain_of_choosing(values: Tensor, base: Tensor, sign: int, binary: bool = False) -> Difference:
    """Return what picking the best of some rows of units gains on `base`, on held-out folds.

    The folds' choices rest on each other's units, which can double the variance of the mean.
    """
    chosen = values.gather(0, held_out_choice(sign * values)[None])[0]
    mean, low, high = paired_interval(chosen, base, binary)
    return Difference(mean, mean - math.sqrt(2) * (mean - low), mean + math.sqrt(2) * (high - mean))


def cross_fitted_mixture(members: Tensor, labels: Tensor) -> Tensor:
    """Mix each fold of the samples with weights that were fitted on the other folds."""
    mixed = torch.empty_like(members[0])
    for held in fold_masks(len(labels)):
        weights = fit_mixture_weights(members[:, ~held], labels[~held])
        mixed[held] = mix_log_probabilities(members[:, held], weights)
    return mixed
