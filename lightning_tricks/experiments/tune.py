"""Searching over settings, on Optuna."""

import itertools
import math
import re
from collections.abc import Callable, Sequence
from typing import Any

import optuna
from lightning.pytorch import LightningModule, Trainer
from optuna.distributions import (
    BaseDistribution,
    CategoricalDistribution,
    FloatDistribution,
    IntDistribution,
)
from optuna.storages.journal import JournalFileBackend, JournalFileOpenLock, JournalStorage
from optuna.trial import FrozenTrial, TrialState

from lightning_tricks.callbacks.base import Stateful
from lightning_tricks.experiments.engine.digests import digest
from lightning_tricks.experiments.engine.trainings import Trainings
from lightning_tricks.storage.paths import is_remote

SAMPLERS: dict[str, Callable[[int], optuna.samplers.BaseSampler]] = {
    "grid": optuna.samplers.RandomSampler,
    "random": optuna.samplers.RandomSampler,
    "bayesian": lambda seed: optuna.samplers.TPESampler(n_startup_trials=6, seed=seed),
    "evolutionary": lambda seed: optuna.samplers.NSGAIISampler(population_size=6, seed=seed),
}
RANGE = re.compile(r"(log:)?([-+.\de]+?)\.\.([-+.\de]+)")
GRID_POINTS, MAX_GRID = 5, 100_000
Space = dict[str, BaseDistribution]


def parse_space(specs: Sequence[str], takes_fractions: Callable[[str, float], bool]) -> Space:
    """Read `key=a,b,c`, `key=low..high` and `key=log:low..high`. Choices stay text for the parser.

    A range with whole ends is of whole numbers only if its key takes no others.

    >>> parse_space(["model.mixup=0,0.2"], lambda key, example: True)
    {'model.mixup': CategoricalDistribution(choices=('0', '0.2'))}
    """
    space: Space = {}
    for spec in specs:
        key, _, values = (part.strip() for part in spec.removeprefix("--").partition("="))
        # A comma within brackets belongs to a list.
        choices = [choice.strip() for choice in re.split(r",(?![^\[{]*[\]}])", values)]
        try:
            if match := RANGE.fullmatch(values):
                ends, log = match.groups()[1:], bool(match[1])
                whole = all(end.lstrip("-").isdecimal() for end in ends)
                whole = whole and not takes_fractions(key, float(ends[0]) + 0.5)
                if whole and int(ends[1]) - int(ends[0]) == 1:
                    raise ValueError(
                        f"write {','.join(ends)} for these two, or {ends[0]}.0..{ends[1]}.0"
                    )
                kind: Any = (IntDistribution, int) if whole else (FloatDistribution, float)
                space[key] = kind[0](*map(kind[1], ends), log=log)
            elif key and len(choices) > 1 and all(choices):
                space[key] = CategoricalDistribution(choices)
            else:
                raise ValueError("write KEY=a,b,c or KEY=low..high or KEY=log:low..high")
        except ValueError as error:
            raise ValueError(f"Cannot search {spec!r}: {error}") from error
    return space


def _grid(space: Space) -> list[dict[str, Any]]:
    def points(kind: Any) -> list[Any]:
        if isinstance(kind, CategoricalDistribution):
            return list(kind.choices)
        to, back = (math.log, math.exp) if kind.log else (float, float)
        step = (to(kind.high) - to(kind.low)) / (GRID_POINTS - 1)
        inner = [back(to(kind.low) + step * index) for index in range(1, GRID_POINTS - 1)]
        inner = [
            round(x) if isinstance(kind, IntDistribution) else float(f"{x:.6g}") for x in inner
        ]
        return list(dict.fromkeys([kind.low, *inner, kind.high]))

    axes = list(map(points, space.values()))
    if math.prod(map(len, axes)) > MAX_GRID:
        raise ValueError(f"The grid has more than {MAX_GRID:,} points. Use another sampler.")
    return [dict(zip(space, point, strict=True)) for point in itertools.product(*axes)]


class Pruning(Stateful):
    """Stops a trial whose validation falls behind the median of the earlier ones."""

    def __init__(self, trial: optuna.Trial, metric: str) -> None:
        self.trial = trial
        self.metric = metric
        self.validations = 0

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if not trainer.sanity_checking and self.metric in trainer.callback_metrics:
            self.validations += 1
            self.trial.report(float(trainer.callback_metrics[self.metric]), self.validations)
            if self.trial.should_prune() and not trainer.should_stop:
                raise optuna.TrialPruned

    def saved_state(self) -> dict[str, Any]:
        return {"validations": self.validations}

    def restore_state(self, state: dict[str, Any]) -> None:
        self.validations = state["validations"]


class Search:
    """A study whose journal is named after its first run and its space, and so resumes.

    That run gives the metric. It is the base's or, for a script, that of the first values.

    Attributes:
        base_value: What there is to beat, if there is a base.
    """

    def __init__(
        self, trainings: Trainings, space: Space, sampler: str, tell: Callable[[str], None]
    ) -> None:
        optuna.logging.set_verbosity(optuna.logging.ERROR)
        self.trainings = trainings
        self.subject = trainings.subject
        self.space = space
        self.sampler = sampler
        self.tell = tell
        store = trainings.store
        if store is None or is_remote(store.folder):
            raise ValueError("A search appends to its journal, so default_root_dir must be local.")
        for key, kind in space.items():
            for value in _ends(kind):
                self.subject.with_settings({key: value})
            if isinstance(kind, IntDistribution):
                tell(f"{key} takes whole numbers from {kind.low} to {kind.high}.")
        first = trainings.base
        if not self.subject.has_base:
            first = self.subject.with_settings({key: _ends(kind)[0] for key, kind in space.items()})
        outcome = trainings.alone(first, self.subject.first_seed)
        if not trainings.is_judged:
            raise FloatingPointError(
                f"The first run diverged: {first.name}. Start from a lower rate."
            )
        value = trainings.value(first, self.subject.first_seed)
        self.base_value = value if self.subject.has_base else None
        # With other code or data the first run is made again, and the old trials do not count.
        decisive = trainings.key(first), outcome.folder, trainings.metric, trainings.mode
        name = digest((decisive, repr(space), sampler))
        journal = str(store.folder / f"journal_{name}.log")
        # The default lock is a symbolic link, which Windows does not grant to everyone.
        storage = JournalStorage(JournalFileBackend(journal, JournalFileOpenLock(journal)))
        direction: Any = "maximize" if trainings.mode == "max" else "minimize"
        self.study = optuna.create_study(
            storage=storage, study_name=name, direction=direction, load_if_exists=True
        )

    def finished(self) -> list[FrozenTrial]:
        return self.study.get_trials(False, (TrialState.COMPLETE, TrialState.PRUNED))

    def run(self, trials: int | None, prune: bool) -> None:
        """Go on until so many trials have ended; by default 20, or the whole grid."""
        study = self.study
        for trial in study.get_trials(False, (TrialState.RUNNING,)):
            study.tell(trial.number, state=TrialState.FAIL)
            study.enqueue_trial(trial.params)
        if self.sampler == "grid":
            grid = _grid(self.space)
            trials = min(trials or len(grid), len(grid))
            for point in grid[:trials]:
                study.enqueue_trial(point, skip_if_exists=True)
        trials = trials or 20
        # A sampler that began again with its first seed would repeat its first trials.
        study.sampler = SAMPLERS[self.sampler](len(study.trials))
        study.pruner = optuna.pruners.MedianPruner(4, 2) if prune else optuna.pruners.NopPruner()
        while (number := len(self.finished()) + 1) <= trials:
            self.tell(f"[{number}/{trials}] {self._try(study.ask(self.space))}")

    def _try(self, trial: optuna.Trial) -> str:
        settings = " ".join(
            f"{k}={v:.4g}" if isinstance(v, float) else f"{k}={v}" for k, v in trial.params.items()
        )
        trainings = self.trainings
        variant = self.subject.with_settings(trial.params)
        seed = self.subject.first_seed
        observers = [] if self.subject.is_own_process else [Pruning(trial, trainings.metric or "")]
        try:
            trainings.alone(variant, seed, observers)
        except optuna.TrialPruned:
            self.study.tell(trial, state=TrialState.PRUNED)
            return f"{settings}: pruned"
        value = trainings.value(variant, seed)
        if math.isfinite(value):
            self.study.tell(trial, value)
            return f"{settings}: {value:.4g}"
        self.study.tell(trial, -math.inf if trainings.mode == "max" else math.inf)
        return f"{settings}: diverged"

    def best(self) -> tuple[dict[str, Any], float]:
        """Return the best trial's settings and score."""
        best = self.study.best_trial
        if best.value is None or not math.isfinite(best.value):
            raise FloatingPointError("Every trial diverged. Search lower learning rates.")
        complete = self.study.get_trials(False, (TrialState.COMPLETE,))
        tied = {repr(trial.params) for trial in complete if trial.value == best.value}
        if len(tied) > 1 and all(trial.value == best.value for trial in complete):
            raise ValueError(
                f"Every trial scored {best.value:.4g}, so there is no best. Does "
                f"{' or '.join(self.space)} have any effect on {self.trainings.metric}?"
            )
        if len(tied) > 1:
            self.tell(f"{len(tied)} different trials tie for the best score. This is the first.")
        return best.params, best.value


def _ends(kind: Any) -> Sequence[Any]:
    return getattr(kind, "choices", None) or (kind.low, kind.high)
