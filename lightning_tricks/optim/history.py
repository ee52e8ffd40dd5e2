"""Rebuilding any average of a run's weights from their running sums at a few steps.

Two neighbouring sums give the mean of the steps between them. An average is described by its
cumulative weights: entry t is the share that it gives to the first t steps. The goal is that of
post-hoc EMA (Karras et al., arXiv 2312.02696), which combines power-function averages instead.
"""

from collections.abc import Collection, Sequence

import numpy as np


def ema_shares(decay: float, steps: int) -> np.ndarray:
    """Return the cumulative weights of an EMA that begins as a copy of the first step.

    >>> ema_shares(0.5, 3).tolist()
    [0.0, 0.25, 0.5, 1.0]
    """
    shares = float(decay) ** np.arange(steps, -1, -1)
    shares[0] = 0
    return shares


def mean_shares(skipped: int, steps: int) -> np.ndarray:
    """Return the cumulative weights of the mean of all but the first `skipped` steps."""
    return (np.arange(steps + 1) - skipped).clip(min=0) / (steps - skipped)


def local_speeds(sums: np.ndarray, marks: Sequence[int]) -> np.ndarray:
    """Estimate how far the weights move in each step, from a row of sums for each mark."""
    knots = np.array([0, *marks])
    lengths = np.diff(knots)
    means = np.diff(sums, axis=0, prepend=0) / lengths[:, None]
    # A random walk's squared distance grows in proportion to time.
    squares = (np.abs(np.diff(means, axis=0)) ** 2).sum(1) / (lengths[1:] + lengths[:-1])
    steps = np.arange(knots[-1] + 1)
    if not (squares.any() and np.isfinite(squares).all()):
        return np.ones(len(steps))
    logarithms = np.log((squares / squares.max()).clip(min=1e-14))
    return np.exp(np.interp(steps, knots[1:-1], logarithms) / 2)


def fit_sums(
    shares: np.ndarray, marks: Sequence[int], speeds: np.ndarray
) -> tuple[list[float], float]:
    """Return factors for the sums up to each mark that make an average, and the expected error.

    Sums can only make cumulative weights that are straight between marks. The least-squares fit
    of those is the best one for a random walk at these `speeds`. The error is that of such a
    walk, relative to the average's distance from the last weights. The last mark is the last step.
    """
    knots = np.array([0, *marks])
    steps = np.arange(len(shares))
    right = np.searchsorted(knots, steps).clip(min=1)
    left = right - 1
    rising = (steps - knots[left]) / (knots[right] - knots[left])
    hats = (left, (1 - rising) * speeds), (right, rising * speeds)
    gram = np.zeros((len(knots), len(knots)))
    overlap = np.zeros(len(knots))
    for row, height in hats:
        np.add.at(overlap, row, height * shares * speeds)
        for column, other_height in hats:
            np.add.at(gram, (row, column), height * other_height)
    # The ends are fixed, so that the weights add up to one.
    inner = np.linalg.solve(gram[1:-1, 1:-1], overlap[1:-1] - gram[1:-1, -1])
    fitted = np.array([0, *inner, 1])
    miss = np.linalg.norm((np.interp(steps, knots, fitted) - shares) * speeds)
    distance = float(np.linalg.norm(shares[:-1] * speeds[:-1]))
    slopes = np.diff(fitted) / np.diff(knots)
    factors = slopes - np.append(slopes[1:], 0)
    return factors.tolist(), float(miss / max(distance, 1e-30))


def least_needed(marks: Sequence[int], wanted: Collection[int]) -> int:
    """Return the mark whose loss costs least. The first, the last and `wanted` ones stay.

    Short averages need marks near the end. Long ones need some near the beginning, where the
    weights move fastest.
    """
    last = marks[-1]

    def cost(index: int) -> tuple[bool, float]:
        mark = marks[index]
        tolerable_gap = min(last - mark + 4, 4 * mark + last / 20, last / 3)
        return mark in wanted, (marks[index + 1] - marks[index - 1]) / tolerable_gap

    return marks[min(range(1, len(marks) - 1), key=cost)]
