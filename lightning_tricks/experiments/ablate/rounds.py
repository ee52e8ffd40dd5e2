"""Adding seeds until each variant is settled."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import count, takewhile
from statistics import stdev

from lightning_tricks.analysis.paired import FIRST_LOOK, Rule
from lightning_tricks.experiments.engine.samples import are_same
from lightning_tricks.experiments.engine.store import Outcome
from lightning_tricks.experiments.engine.subject import Variant
from lightning_tricks.experiments.engine.trainings import Trainings

MAX_SEEDS = 20
MOST_SEEDS = 10_000


@dataclass(frozen=True)
class Design:
    """How many seeds a study takes, and what counts as a gain. See `ablate` for the fields."""

    margin: float | None = None
    seeds: int | None = None
    max_seeds: int = MAX_SEEDS
    same_samples: bool = False

    def __post_init__(self) -> None:
        if self.margin is not None and not 0 < self.margin < math.inf:
            raise ValueError(f"margin must be a positive gain in the metric, not {self.margin}")
        if self.seeds is not None and self.seeds < 2:
            raise ValueError("An interval needs at least 2 seeds, and 5 are much better.")
        if self.max_seeds < FIRST_LOOK:
            raise ValueError(f"max_seeds must be at least {FIRST_LOOK}, not {self.max_seeds}")
        if max(self.seeds or 0, self.max_seeds) > MOST_SEEDS:
            raise ValueError(f"A study takes at most {MOST_SEEDS:,} seeds.")


class Rounds:
    """A base and some variants, on the seeds from `first_seed` on."""

    def __init__(
        self, trainings: Trainings, variants: Sequence[Variant], design: Design, first_seed: int
    ) -> None:
        self.trainings = trainings
        self.base = trainings.base
        self.variants = variants
        self.design = design
        self.first_seed = first_seed
        self._flaws: dict[Variant, str] = {}

    def outcomes(self, variant: Variant) -> list[Outcome]:
        """Return a variant's runs, up to the first seed that is missing."""
        found = self.trainings.outcomes
        seeds = takewhile(lambda seed: (variant, seed) in found, count(self.first_seed))
        return [found[variant, seed] for seed in seeds]

    def values(self, variant: Variant) -> list[float]:
        metric = self.trainings.metric or ""
        return [outcome.record.value(metric) for outcome in self.outcomes(variant)]

    def rule(self) -> Rule:
        scores = list(filter(math.isfinite, self.values(self.base)))
        margin = self.design.margin or (stdev(scores) if len(scores) > 1 else 0.0)
        higher_is_better = self.trainings.mode == "max"
        return Rule(higher_is_better, margin, len(self.variants), self.design.seeds is None)

    def run(self) -> None:
        if self.design.seeds:
            self._gather(dict.fromkeys(self.variants, self.design.seeds))
            return
        wanted = dict.fromkeys(self.variants, FIRST_LOOK)
        while wanted:
            self._gather(wanted)
            if self.trainings.is_out_of_time:
                return
            wanted = self._next_round()

    def _gather(self, wanted: dict[Variant, int]) -> None:
        most = max(wanted.values())
        self.trainings.gather(
            (variant, self.first_seed + offset)
            for offset in range(most)
            for variant, seeds in {self.base: most, **wanted}.items()
            if offset < seeds
        )

    def _next_round(self) -> dict[Variant, int]:
        """Return how many seeds each open variant is to have next."""
        rule = self.rule()
        base = self.values(self.base)
        budget = self.design.max_seeds
        if not any(map(math.isfinite, base)) and len(base) >= 2 * FIRST_LOOK:
            return {}
        done = {}
        for variant in self.variants:
            values = self.values(variant)
            # The default margin moves with the base's seeds, and may open a variant again.
            if len(values) >= budget or self.flaw(variant) or rule.is_settled(base, values):
                continue
            if not rule.is_out_of_reach(base, values, budget):
                done[variant] = len(values)
        # Enough seeds to keep every worker busy. Riders need no worker.
        runs = 1 + sum(not self.outcomes(variant)[-1].record.rode for variant in done)
        step = math.ceil(self.trainings.pool.size / runs)
        return {variant: min(budget, seeds + step) for variant, seeds in done.items()}

    def flaw(self, variant: Variant) -> str | None:
        """Say why a variant's scores cannot be set against the base's."""
        if variant not in self._flaws and (flaw := self._find_flaw(variant)):
            self._flaws[variant] = flaw
        return self._flaws.get(variant)

    def _find_flaw(self, variant: Variant) -> str | None:
        pairs = list(zip(self.outcomes(self.base), self.outcomes(variant), strict=False))
        pairs = [pair for pair in pairs if not any(outcome.record.diverged for outcome in pair)]
        if len(pairs) < 2:
            return None
        arms = list(zip(*pairs, strict=True))
        metric = self.trainings.metric or ""
        if all(_is_constant(arm, metric) for arm in arms) or any(map(_starts_alike, arms)):
            return (
                "its runs or the base's do not vary with the seed, so they are as good as one run. "
                "Use the study's seed in place of a fixed one, as in seed_everything(seed)"
            )
        if not (
            self.design.same_samples or all(_has_same_samples(*pair, metric) for pair in pairs)
        ):
            return (
                "it was scored on other validation samples than the base. If only their "
                "preprocessing differs, say so with --same_samples (same_samples=True in Python)"
            )
        store = self.trainings.store
        names = {outcome.inputs for pair in pairs for outcome in pair if outcome.inputs}
        if store and (file := store.disagreement(names)):
            return f"{file} changed during the study. Run the study again"
        return None


def _is_constant(runs: Sequence[Outcome], metric: str) -> bool:
    """An accuracy may be the same by chance, so the weights must be too."""
    return len({(run.record.value(metric), run.record.ending) for run in runs}) == 1


def _starts_alike(runs: Sequence[Outcome]) -> bool:
    """Such runs may still differ on a GPU, but by far less than seeds do."""
    beginnings = {run.record.beginning for run in runs}
    return len(beginnings) == 1 and None not in beginnings


def _has_same_samples(base: Outcome, variant: Outcome, metric: str) -> bool:
    if variant.record.rode:
        return True
    source = base.record.source(metric)
    # Of what `train` returns, all that is known is what its Trainer scored last.
    if source == "returned":
        source = "tested" if "tested" in base.record.samples else "validated"
    return are_same(base.record.samples.get(source or ""), variant.record.samples.get(source or ""))
