"""The rows that are made of others: weighted ensembles, ensembles of runs, and soups.

Whatever is fitted or chosen on the split that chooses is scored there fold by fold, each with what
the other folds gave.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import cache

import torch
from torch import Tensor

from lightning_tricks.analysis.selection import cross_fitted_mixture, fold_masks
from lightning_tricks.experiments.compare.rows import Row, derived_pass
from lightning_tricks.experiments.compare.scoring import Scorer
from lightning_tricks.optim.ensembling import fit_mixture_weights, mix_log_probabilities
from lightning_tricks.runs.ensembling import can_ensemble
from lightning_tricks.runs.overrides import changes
from lightning_tricks.runs.recipes import Ingredient, Recipe
from lightning_tricks.runs.run import Run
from lightning_tricks.storage.formats import CONFIG_KEY
from lightning_tricks.storage.starting_points import is_starting_point

ENSEMBLE, UNIFORM, GREEDY = "ensemble of the runs", "uniform soup", "greedy soup"


def recipe(
    home: Run, kind: str, parts: Sequence[tuple[Run, str]], shares: Sequence[float] | None = None
) -> Recipe:
    source = Ingredient.of(home.checkpoint, "", home.folder)
    ingredients = tuple(Ingredient.of(run.checkpoint, name, home.folder) for run, name in parts)
    return Recipe(kind, source, ingredients, shares and tuple(shares))  # type: ignore[arg-type]


def weighted(scorer: Scorer, plain: Row) -> tuple[Row, list[float]] | None:
    """Return an ensemble with fitted shares, and those shares."""
    fitted = plain.passes[scorer.split]
    if fitted.members is None or fitted.labels is None or not scorer.score or fitted.samples < 2:
        return None
    shares = fit_mixture_weights(fitted.members, fitted.labels)
    passes = {}
    for split, done in plain.passes.items():
        assert done.members is not None
        if done is fitted:
            mixed = cross_fitted_mixture(fitted.members, fitted.labels)
        else:
            mixed = mix_log_probabilities(done.members, shares)
        passes[split] = derived_pass(mixed, done, done.seconds_per_sample)
    row = Row(f"{plain.name}, weighted", passes, plain.networks)
    scorer.add_units(row)
    return row, shares.tolist()


def take_same_inputs(runs: Sequence[Run], scorer: Scorer) -> bool:
    """Tell whether one batch suits every run, which a joint model needs."""
    formats = [getattr(scorer.evaluators[run].data, "export_metadata", None) for run in runs]
    return all(own == formats[0] for own in formats)


def ensemble_of_runs(scorer: Scorer, runs: Sequence[Run], served: Sequence[Row]) -> Row | None:
    if not all(can_ensemble(run.model) for run in runs):
        return None
    if take_same_inputs(runs, scorer):
        runs[0].recipes[ENSEMBLE] = recipe(runs[0], "ensemble", [(run, run.served) for run in runs])
        return scorer.row(runs[0], ENSEMBLE)
    if not scorer.score:
        scorer.skipped[ENSEMBLE] = "The runs prepare their inputs differently."
        return None
    passes = {}
    for split in scorer.splits:
        own = [row.passes[split] for row in served]
        members = torch.stack([done.log_probabilities for done in own])  # type: ignore[misc]
        seconds = sum(done.seconds_per_sample for done in own)
        passes[split] = replace(
            derived_pass(mix_log_probabilities(members), own[0], seconds), members=members
        )
    row = Row(ENSEMBLE, passes, len(runs))
    scorer.add_units(row)
    return row


def may_share_a_basin(runs: Sequence[Run]) -> bool:
    """Tell whether the runs have one network and, as far as their configs say, one start."""
    shapes = [
        {key: getattr(t, "shape", None) for key, t in run.checkpoint.weights.items()}
        for run in runs
    ]
    if any(own != shapes[0] for own in shapes):
        return False
    if not all(CONFIG_KEY in run.checkpoint.content for run in runs):
        return True
    starts = [
        {
            flag: value
            for flag, value in changes({}, run.checkpoint.config["model"])
            if is_starting_point(flag.rpartition(".")[2], value)
        }
        for run in runs
    ]
    return bool(starts[0]) and all(start == starts[0] for start in starts)


def soups(scorer: Scorer, runs: Sequence[Run], served: Sequence[Row]) -> Iterator[Row]:
    """Yield the mean of all the runs' weights, and of those that help (arXiv 2203.05482)."""
    home = runs[0]

    def soup_recipe(chosen: frozenset[int]) -> Recipe:
        return recipe(home, "soup", [(runs[index], runs[index].served) for index in sorted(chosen)])

    @cache
    def scored(chosen: frozenset[int]) -> Row | None:
        if len(chosen) == 1:
            return served[min(chosen)]
        home.recipes[GREEDY] = soup_recipe(chosen)
        return scorer.row(home, GREEDY, UNIFORM)

    everything = frozenset(range(len(runs)))
    uniform = scored(everything)
    home.recipes.pop(GREEDY)
    if uniform is None:
        return
    home.recipes[UNIFORM] = soup_recipe(everything)
    yield uniform
    if uniform.units is None or any(row.units is None for row in served):
        return

    def goodness(chosen: frozenset[int], units: Tensor) -> float:
        row = scored(chosen)
        return (
            -torch.inf
            if row is None or row.units is None
            else scorer.sign * float(row.units[units].mean())
        )

    masks = fold_masks(len(uniform.units))
    by_fold = [scored(_greedy(len(runs), goodness, ~held)) for held in masks]
    final = _greedy(len(runs), goodness, torch.ones_like(masks[0]))
    row = _held_out_row(scorer, scored(final), by_fold, masks)  # type: ignore[arg-type]
    home.recipes[GREEDY] = (
        soup_recipe(final) if len(final) > 1 else replace(soup_recipe(final), kind="ensemble")
    )
    yield row


def _greedy(
    count: int, goodness: Callable[[frozenset[int], Tensor], float], units: Tensor
) -> frozenset[int]:
    """Start from the best run, and add each next best unless it makes the soup worse."""
    ranked = sorted(range(count), key=lambda index: -goodness(frozenset([index]), units))
    chosen = frozenset(ranked[:1])
    for index in ranked[1:]:
        if goodness(chosen | {index}, units) >= goodness(chosen, units):
            chosen |= {index}
    return chosen


def _held_out_row(scorer: Scorer, final: Row, by_fold: Sequence[Row], masks: list[Tensor]) -> Row:
    """Return the final choice, with each fold of the choosing split scored by its own choice."""
    assert final.units is not None
    done = final.passes[scorer.split]
    units = final.units.clone()
    for row, held in zip(by_fold, masks, strict=True):
        units[held] = row.units[held]  # type: ignore[index]
    if scorer.score and done.log_probabilities is not None:
        mixed = done.log_probabilities.clone()
        for row, held in zip(by_fold, masks, strict=True):
            mixed[held] = row.passes[scorer.split].log_probabilities[held]  # type: ignore[index]
        honest = derived_pass(mixed, done, done.seconds_per_sample)
    else:
        flattery = float((final.units - units).mean())
        honest = replace(done, metrics={scorer.metric: done.metrics[scorer.metric] - flattery})
    return Row(GREEDY, final.passes | {scorer.split: honest}, units=units)
