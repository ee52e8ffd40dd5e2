"""How often the verdicts of `ablate` are wrong, and how many trainings they take, in simulation."""

from collections.abc import Callable
from importlib.util import find_spec

import numpy as np
from numpy.typing import NDArray

from lightning_tricks.analysis.paired import FIRST_LOOK, PairedDifference, Rule
from lightning_tricks.reporting.tables import markdown_table

BUDGET = 20
NOISE: dict[str, Callable[[np.random.Generator, tuple[int, ...]], NDArray]] = {
    "normal": lambda rng, shape: rng.normal(size=shape),
    "accuracy on 60 images": lambda rng, shape: rng.binomial(60, 0.98, shape) / 60,
    "skewed": lambda rng, shape: rng.lognormal(size=shape),
    "uniform": lambda rng, shape: rng.uniform(size=shape),
    "now and then collapsed": lambda rng, shape: (
        rng.normal(size=shape) - 20 * (rng.random(shape) < 0.1)
    ),
    "now and then diverged": lambda rng, shape: np.where(
        rng.random(shape) < 0.2, np.nan, rng.random(shape)
    ),
}
#: Thirteen tricks on CIFAR-10: the gain in points, its spread between seeds, and whether it rides.
TABLE = [
    *[(-0.2, 0.23, True), (0.0, 0.47, True), (0.3, 0.19, True)],
    *[(-0.4, 1.07, False), (0.1, 1.87, False), (-2.2, 1.64, False), (-0.8, 0.8, False)],
    *[(-2.0, 3.0, False), (-1.4, 0.87, False), (-2.5, 1.38, False), (0.7, 0.42, False)],
    *[(0.1, 1.05, False), (0.2, 1.12, False)],
]


def seeds_taken(rule: Rule, base: NDArray, variant: NDArray) -> int:
    for seeds in range(FIRST_LOOK, BUDGET):
        scores = list(base[:seeds]), list(variant[:seeds])
        if rule.is_settled(*scores) or rule.is_out_of_reach(*scores, BUDGET):
            return seeds
    return BUDGET


def stopped(rule: Rule, base: NDArray, variant: NDArray) -> PairedDifference:
    seeds = seeds_taken(rule, base, variant)
    return rule.judge(list(base[:seeds]), list(variant[:seeds]))


def simulated_table(
    table: list[tuple[float, float, bool]], rng: np.random.Generator
) -> tuple[int, int]:
    """Return how many tricks one study decides at a margin of 1, and its trainings."""
    rule = Rule(True, 1.0, len(table), in_rounds=True)
    base = 0.8 * rng.normal(size=BUDGET)
    results = [
        stopped(rule, base, base + gain + spread * rng.normal(size=BUDGET))
        for gain, spread, _ in table
    ]
    own = [result.seeds for result, (*_, rides) in zip(results, table, strict=True) if not rides]
    decided = sum(result.verdict != "inconclusive" for result in results)
    return decided, max(result.seeds for result in results) + sum(own)


def adastop_table(
    table: list[tuple[float, float, bool]], rng: np.random.Generator
) -> tuple[int, int]:
    """The same by AdaStop (`pip install adastop`), whose `equal` only says that it gave up."""
    from adastop import MultipleAgentsComparator

    base = 0.8 * rng.normal(size=BUDGET)
    scores = [base] + [base + gain + spread * rng.normal(size=BUDGET) for gain, spread, _ in table]
    pairs = np.array([(0, index) for index in range(1, len(scores))])
    comparator = MultipleAgentsComparator(5, BUDGET // 5, 2000, pairs, 0.05, seed=0)
    seeds = np.zeros(len(scores), int)
    while not comparator.is_finished:
        seeds[np.unique(comparator.current_comparisons)] += 5
        seen = {str(index): values[: seeds[index]] for index, values in enumerate(scores)}
        comparator.partial_compare(seen, verbose=False)
    decided = sum(verdict != "equal" for verdict in comparator.decisions.values())
    return decided, int(seeds[[True, *(not rides for *_, rides in table)]].sum())


def main() -> None:
    rng = np.random.default_rng(1)
    rows = [["scores", "false verdict, 1 variant", "8 variants", "gain of the margin dismissed"]]
    for name, noise in NOISE.items():
        margin = float(np.nanstd(noise(rng, (10_000,))))
        rates = []
        for variants, studies in (1, 1000), (8, 400):
            rule = Rule(True, margin, variants, in_rounds=True)
            wrong = [
                any(stopped(rule, base, other).verdict in ("better", "worse") for other in others)
                for base, *others in noise(rng, (studies, 1 + variants, BUDGET))
            ]
            rates.append(np.mean(wrong))
        rule = Rule(True, margin, in_rounds=True)
        verdicts = [stopped(rule, a, b + margin).verdict for a, b in noise(rng, (1000, 2, BUDGET))]
        rates.append(np.isin(verdicts, ["no gain", "worse"]).mean())
        rows.append([name, *(f"{rate:.1%}" for rate in rates)])
    print(markdown_table(rows))
    rules = {"ablate": (simulated_table, 300)}
    if find_spec("adastop"):
        rules["AdaStop"] = adastop_table, 10
    for name, (study, repeats) in rules.items():
        decided, trainings = np.mean([study(TABLE, rng) for _ in range(repeats)], 0)
        print(f"{name} decides {decided:.1f} of {len(TABLE)} tricks in {trainings:.0f} trainings.")


if __name__ == "__main__":
    main()
