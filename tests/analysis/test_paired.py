import math

import numpy as np
import pytest
from scipy import special, stats

from benchmarks.verdicts import NOISE, TABLE, simulated_table, stopped
from lightning_tricks.analysis.paired import ERROR_RATE, Rule, level_of_look


@pytest.mark.parametrize(("seeds", "variants"), [(3, 1), (5, 4), (None, 1), (None, 4)])
@pytest.mark.parametrize("noise", NOISE)
def test_a_true_null_gets_a_verdict_in_at_most_one_study_of_twenty(noise, seeds, variants):
    shape = (2000 if seeds else 400) // variants, 1 + variants, seeds or 20
    rule = Rule(True, 0.0, variants, in_rounds=not seeds)
    wrong = [
        any(rule.judge(base, other).verdict in ("better", "worse") for other in others)
        for base, *others in NOISE[noise](np.random.default_rng(0), shape)
    ]
    # In rounds, `judge` answers for every look that could have stopped the study.
    assert np.mean(wrong) <= 0.05


@pytest.mark.parametrize("noise", ["normal", "skewed", "now and then collapsed"])
def test_a_gain_of_the_margin_is_seldom_dismissed(noise):
    rule = Rule(True, 0.5, in_rounds=True)
    scores = NOISE[noise](np.random.default_rng(0), (300, 2, 20))
    verdicts = [stopped(rule, base, other + 0.5).verdict for base, other in scores]
    assert np.isin(verdicts, ["no gain", "worse"]).mean() <= 0.05


@pytest.mark.parametrize("rate", [0.04, 0.005])
def test_the_looks_together_keep_their_error_rate(rate):
    draws = np.random.default_rng(0).normal(size=(40_000, 40))
    seeds = np.arange(3, 41)
    means = draws.cumsum(1)[:, 2:] / seeds
    variances = (np.square(draws).cumsum(1)[:, 2:] - seeds * means**2) / (seeds - 1)
    bounds = -special.stdtrit(seeds - 1, [level_of_look(count, rate) for count in seeds])
    crossed = (means / np.sqrt(variances / seeds) > bounds).any(1)
    assert crossed.mean() == pytest.approx(rate, rel=0.2)


def test_eleven_of_thirteen_tricks_are_decided_in_ninety_trainings():
    rng = np.random.default_rng(0)
    decided, trainings = np.mean([simulated_table(TABLE, rng) for _ in range(40)], 0)
    assert decided >= 11
    assert trainings <= 90


def test_the_interval_is_students_and_a_real_gain_is_found():
    rng = np.random.default_rng(0)
    base = rng.normal(size=8)
    variant = base + 0.5 + 0.1 * rng.normal(size=8)
    ours = Rule(higher_is_better=False, variants=3).judge(base, variant)
    expected = stats.ttest_rel(variant, base).confidence_interval(1 - ERROR_RATE / 3)
    assert (ours.low, ours.high, ours.verdict) == (*map(pytest.approx, expected), "worse")
    assert Rule(True).judge(base, variant).verdict == "better"
    assert Rule(True).judge(base, [math.nan, *variant[1:]]).verdict == "inconclusive"


@pytest.mark.parametrize("in_rounds", [False, True])
def test_a_wreck_is_worse_however_erratic(in_rounds):
    base = [2.8, 2.6, 3.0, 2.7, 2.9]
    wreck = [12.0, 400.0, math.nan, 30.0, 9.0]
    assert Rule(False, 0.2, 18, in_rounds).judge(base, wreck).verdict == "worse"
    assert (
        Rule(False, 0.2, 18, in_rounds).judge([*wreck[:2], 50.0, *wreck[3:]], base).verdict
        == "better"
    )
    assert not Rule(False, 0.2, 18, True).is_settled(base[:3], [4.0, 4.4, 4.1])


def test_the_seeds_that_are_foreseen_do_settle_it():
    gains = 0.3 + np.tile([1.0, -1.0], 200)
    rule = Rule(True, 0.1, in_rounds=True)
    seeds = 10 + rule.seeds_needed(np.zeros(10), gains[:10])
    assert rule.judge(np.zeros(seeds), gains[:seeds]).verdict == "better"
    assert rule.judge(np.zeros(seeds), gains[: int(0.7 * seeds)]).verdict == "inconclusive"
