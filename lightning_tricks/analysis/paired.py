"""Is a variant better than its base, judged by runs that share their seeds?

Everything here works on gains: differences whose sign is turned so that more is better.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from typing import Literal

import numpy as np
from numpy.typing import NDArray

Verdict = Literal["better", "worse", "no gain", "inconclusive"]
# Each promise is 5%. The rest is room for scores that are not quite normal.
ERROR_RATE = 0.04
#: The level of the test for a wreck. It takes the variant's best run, so it errs far less often.
WRECK_RATE = 0.01
#: A study in rounds gives its first verdicts on so many seeds.
FIRST_LOOK = 3
#: Looks after so many seeds get ever less of the error rate, so that no budget can exhaust it.
FULL_LOOKS = 10
#: In rounds, so many runs must all diverge. Fewer do so by chance where some of the base's would.
DIVERGED_RUNS = 5
MOST_SEEDS_FORESEEN = 1000


@dataclass(frozen=True)
class PairedDifference:
    """The variant's mean minus the base's, with an interval. NaN where too few runs scored."""

    difference: float
    low: float
    high: float
    verdict: Verdict
    seeds: int


@dataclass(frozen=True)
class Rule:
    """Student's paired test, with two promises that hold however many seeds are added.

    Among `variants` that change nothing, any is called better or worse in at most 5% of studies.
    A variant that gains `margin` is called `no gain` or worse at most 5% of the time.

    A run without a score is NaN. A variant that lost more runs than the base is never better,
    and one that lost fewer is never dismissed.

    >>> Rule(higher_is_better=True).judge([0.90, 0.92, 0.91], [0.95, 0.972, 0.961]).verdict
    'better'

    Attributes:
        higher_is_better: The direction of the scores.
        margin: The smallest gain that matters.
        variants: How many are judged against the same base.
        in_rounds: Whether the verdicts decide when to stop adding seeds.
    """

    higher_is_better: bool
    margin: float = 0.0
    variants: int = 1
    in_rounds: bool = False

    def judge(self, base: Sequence[float], variant: Sequence[float]) -> PairedDifference:
        """Return the verdict on all seeds or, in rounds, the latest one that decided."""
        scores = self._oriented(base, variant)
        latest = self._look(scores)
        if self.in_rounds and latest.verdict == "inconclusive":
            for seeds in range(latest.seeds - 1, FIRST_LOOK - 1, -1):
                earlier = self._look(scores[:, :seeds])
                if earlier.verdict != "inconclusive":
                    return earlier
        return latest

    def is_settled(self, base: Sequence[float], variant: Sequence[float]) -> bool:
        """Tell whether to stop. `no gain` waits if a few more seeds may well say more."""
        verdict = self.judge(base, variant).verdict
        if verdict != "no gain":
            return verdict != "inconclusive"
        scores = self._oriented(base, variant)
        mean, spread, pairs = _gains(scores)
        nearly_better = mean > self._quantile(pairs + 2, self._share) * spread / math.sqrt(
            pairs + 2
        )
        return not (nearly_better or _looks_wrecked(scores))

    def is_out_of_reach(self, base: Sequence[float], variant: Sequence[float], budget: int) -> bool:
        """Tell whether even twice the budget of seeds would give no verdict, by what is known."""
        seeds = min(len(base), len(variant))
        scores = self._oriented(base, variant)
        if seeds < 2 * FIRST_LOOK or _looks_wrecked(scores) or _looks_wrecked(scores[::-1]):
            return False
        needed = self.seeds_needed(base, variant)
        return needed is None or seeds + needed > 2 * budget

    def seeds_needed(self, base: Sequence[float], variant: Sequence[float]) -> int | None:
        """Estimate the further seeds until a verdict, if the mean and the spread hold."""
        mean, spread, pairs = _gains(self._oriented(base, variant))
        if not spread > 0:
            return None
        for seeds in range(pairs + 1, MOST_SEEDS_FORESEEN):
            error = spread / math.sqrt(seeds)
            differs = abs(mean) > self._quantile(seeds, self._share) * error
            is_small = max(0, mean + self._quantile(seeds, ERROR_RATE) * error) < self.margin
            if differs or is_small:
                return seeds - pairs
        return None

    @property
    def _share(self) -> float:
        """Bonferroni's share of the error rate, for one variant and one direction."""
        return ERROR_RATE / self.variants / 2

    def _quantile(self, seeds: int, rate: float) -> float:
        return _student(seeds - 1, level_of_look(seeds, rate) if self.in_rounds else rate)

    def _oriented(self, base: Sequence[float], variant: Sequence[float]) -> NDArray:
        seeds = min(len(base), len(variant))
        scores = np.array([base[:seeds], variant[:seeds]], float)
        scores[~np.isfinite(scores)] = math.nan
        return scores if self.higher_is_better else -scores

    def _look(self, scores: NDArray) -> PairedDifference:
        mean, spread, pairs = _gains(scores)
        low = high = math.nan
        if pairs > 1:
            error = spread / math.sqrt(pairs)
            reach = self._quantile(pairs, self._share) * error
            low = mean - reach
            high = mean + reach
            # Ruling out a gain is each variant's own promise, so that error rate is not shared.
            if high >= 0:
                high = max(0.0, mean + self._quantile(pairs, ERROR_RATE) * error)
        if not high < 0 and (bound := self._bound_of_wreck(scores)) < 0:
            high = bound
        elif not low > 0 and (bound := self._bound_of_wreck(scores[::-1])) < 0:
            low = -bound
        verdict = self._verdict(scores, low, high)
        if self.higher_is_better:
            return PairedDifference(mean, low, high, verdict, scores.shape[1])
        return PairedDifference(-mean, 0 - high, 0 - low, verdict, scores.shape[1])

    def _verdict(self, scores: NDArray, low: float, high: float) -> Verdict:
        seeds = scores.shape[1]
        base_runs, variant_runs = np.isfinite(scores).sum(1)
        if abs(base_runs - variant_runs) == seeds >= (DIVERGED_RUNS if self.in_rounds else 2):
            return "better" if variant_runs else "worse"
        if low > 0 and variant_runs >= base_runs:
            return "better"
        if high < 0 and variant_runs <= base_runs:
            return "worse"
        if high < self.margin and variant_runs <= base_runs:
            return "no gain"
        return "inconclusive"

    def _bound_of_wreck(self, scores: NDArray) -> float:
        """Bound the gain by the variant's best run and the base's spread alone.

        Student's interval grows with the spread of a wreck, which says nothing in its favour.
        """
        base, variant = scores
        if len(base) < FIRST_LOOK or np.isnan(base).any() or np.isnan(variant).all():
            return math.nan
        spread = max(base.std(ddof=1), _rounding_spread(base[None]))
        quantile = _student(len(base) - 1, WRECK_RATE / self.variants / 2)
        reach = quantile * spread * math.sqrt(2 / len(base)) if spread else math.nan
        return float(np.nanmax(variant) - base.mean() + reach)


def level_of_look(seeds: int, rate: float) -> float:
    """Return the one-sided level of a look, so that all looks up to 40 seeds err at `rate`.

    As in Pocock's design, the early looks have the same level. The divisor is fitted to simulated
    normal scores with a look after every seed, and a test holds it to that.
    """
    divisor = 1.7 + 1.2 * math.log(1 / rate)
    return rate / divisor * min(1, FULL_LOOKS / seeds)


@cache
def _student(degrees: int, level: float) -> float:
    from scipy.special import stdtrit

    return float(-stdtrit(degrees, level))


def _gains(scores: NDArray) -> tuple[float, float, int]:
    """Return the mean, the spread and the number of the gains on seeds where both runs scored."""
    pairs = scores[:, np.isfinite(scores).all(0)]
    gains = pairs[1] - pairs[0]
    if gains.size < 2:
        return float(gains[0]) if gains.size else math.nan, math.nan, gains.size
    return float(gains.mean()), float(max(gains.std(ddof=1), _rounding_spread(pairs))), gains.size


def _looks_wrecked(scores: NDArray) -> bool:
    base, variant = scores[:, np.isfinite(scores).all(0)]
    if not base.size:
        return False
    return bool(variant.max() < base.min() and variant.mean() < base.min() - 3 * np.ptp(base))


def _rounding_spread(pairs: NDArray) -> float:
    """An accuracy moves in steps, so a few differences can agree exactly by chance."""
    if not np.ptp(pairs, axis=1).any():
        return 0.0
    gaps = np.diff(np.unique(pairs))
    return float(gaps[gaps > 1e-6 * gaps.max()].min()) / math.sqrt(6)
