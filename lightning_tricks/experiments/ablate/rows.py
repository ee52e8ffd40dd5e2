"""A study's results, as rows of plain data."""

import math
from dataclasses import asdict
from statistics import fmean, median
from typing import Any

from lightning_tricks.experiments.ablate.rounds import Rounds
from lightning_tricks.experiments.engine.subject import Variant

Row = dict[str, Any]


def described(rounds: Rounds, variant: Variant) -> Row:
    outcomes = rounds.outcomes(variant)
    values = rounds.values(variant)
    metric = rounds.trainings.metric or ""
    scored = [outcome.record for outcome in outcomes if not outcome.record.diverged]
    return {
        "name": variant.name,
        "mean": fmean(list(filter(math.isfinite, values)) or [math.nan]),
        "seeds": len(values),
        "values": values,
        "weights": scored[0].weights(metric) if scored else None,
        "diverged": sum(not math.isfinite(value) for value in values),
        "cached": sum(outcome.is_cached for outcome in outcomes),
        "rode": any(outcome.record.rode for outcome in outcomes),
        "seconds": median([record.seconds for record in scored] or [math.nan]),
        "runs": [outcome.folder for outcome in outcomes],
    }


def judged(rounds: Rounds, variant: Variant, base: Row) -> Row:
    """Return a variant's row. `seeds` counts those that its verdict rests on."""
    rule = rounds.rule()
    row = described(rounds, variant)
    row |= asdict(rule.judge(base["values"], row["values"]))
    row["flaw"] = rounds.flaw(variant)
    if row["flaw"]:
        row |= {"low": math.nan, "high": math.nan, "verdict": "inconclusive"}
    is_open = row["verdict"] == "inconclusive" and not row["flaw"]
    row["seeds_needed"] = rule.seeds_needed(base["values"], row["values"]) if is_open else None
    sign = 1 if rule.higher_is_better else -1
    pairs = zip(base["values"], row["values"][: row["seeds"]], strict=False)
    row["seeds_ahead"] = sum(sign * (new - old) > 0 for old, new in pairs)
    is_timed = base["seconds"] > 0 and not row["rode"]
    row["time_ratio"] = row["seconds"] / base["seconds"] if is_timed else None
    return row
