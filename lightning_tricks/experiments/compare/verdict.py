"""Naming the row to use, and saying how sure that is."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch

from lightning_tricks.analysis.selection import Difference, gain_of_choosing, paired_interval
from lightning_tricks.experiments.compare.rows import Row, per_sample
from lightning_tricks.experiments.compare.scoring import Scorer

# Below this, an interval leans on a normal distribution that the samples cannot show.
MIN_SAMPLES = 30


@dataclass(frozen=True)
class Verdict:
    """What to use.

    Attributes:
        best: The row with the best metric on the split that chooses.
        gain: What that choice changes against the first row, on samples that had no part in it.
        is_settled: Whether the interval of that gain lies on the good side of zero.
        text: All of that in words.
    """

    best: str
    gain: Difference | None
    is_settled: bool
    text: str


def difference(scorer: Scorer, row: Row, base: Row) -> Difference | None:
    """Return a row's difference from the first in the judged metric, if it has an interval."""
    if row.units is None or base.units is None:
        return None
    found = paired_interval(row.units, base.units, scorer.score == "accuracy")
    # The mean over folds is not quite the metric of the whole split.
    shift = row.metrics[scorer.metric] - base.metrics[scorer.metric] - found.mean
    return Difference(*(value + shift for value in found))


def judge(scorer: Scorer, rows: Sequence[Row]) -> Verdict:
    base = rows[0]
    ranked = [row for row in rows if math.isfinite(row.metrics.get(scorer.metric, math.nan))]
    if not ranked:
        raise FloatingPointError(f"{scorer.metric} is not finite for any of the weights.")
    # Of equals, the cheapest.
    best = max(ranked, key=lambda row: (scorer.sign * row.metrics[scorer.metric], -row.networks))
    samples = base.passes[scorer.split].samples
    if len(rows) == 1:
        return Verdict(best.name, None, False, f"There is only {best.name} to use.")
    if best is base:
        text = f"Use {best.name}: no other row has a better {scorer.metric} on {samples:,} samples."
        return Verdict(best.name, None, False, text + _too_few(samples))
    gain, where = _held_out_gain(scorer, ranked, best, base)
    if gain is None:
        text = (
            f"{best.name} has the best {scorer.metric}, but {samples:,} samples are too few to "
            "tell whether that is luck."
        )
        return Verdict(best.name, None, False, text)
    figure = f"{gain.mean:+.3g} [{gain.low:+.3g}, {gain.high:+.3g}] against {base.name}, {where}"
    is_settled = samples >= MIN_SAMPLES and min(scorer.sign * gain.low, scorer.sign * gain.high) > 0
    if is_settled:
        return Verdict(
            best.name, gain, True, f"Use {best.name}: {scorer.metric} changes by {figure}."
        )
    if max(scorer.sign * gain.low, scorer.sign * gain.high) < 0:
        text = f"{best.name} has the best {scorer.metric} by luck: that choice gives {figure}."
        return Verdict(best.name, gain, False, text)
    text = (
        f"{best.name} has the best {scorer.metric}, but the data are too few to tell that it "
        f"helps: choosing the best row gives {figure}."
    )
    return Verdict(best.name, gain, False, text)


def _too_few(samples: int) -> str:
    return " Those are too few to tell the rows apart." if samples < MIN_SAMPLES else ""


def _held_out_gain(
    scorer: Scorer, rows: Sequence[Row], best: Row, base: Row
) -> tuple[Difference | None, str]:
    binary = scorer.score == "accuracy"
    if scorer.score and len(scorer.splits) > 1:
        chosen, first = (per_sample(row.passes["test"], scorer.score) for row in (best, base))
        gain = paired_interval(chosen, first, binary)
        return gain, "on the test split, which had no part in the choice"
    units = [row.units for row in rows if row.units is not None]
    if base.units is None or len(base.units) < 2 or len(units) < len(rows):
        return None, ""
    gain = gain_of_choosing(torch.stack(units), base.units, scorer.sign, binary)
    return gain, "with each fold scored by the choice of the others"
