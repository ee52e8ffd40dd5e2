"""Searching over the keys of a config, on Optuna."""

import hashlib
import itertools
import json
import math
import re
from collections.abc import Callable, Sequence
from typing import Any

import optuna
import yaml
from lightning.pytorch import LightningModule, Trainer
from optuna.distributions import (
    BaseDistribution,
    CategoricalDistribution,
    FloatDistribution,
    IntDistribution,
)
from optuna.storages.journal import JournalFileBackend, JournalStorage
from optuna.trial import FrozenTrial, TrialState

from lightning_tricks.callbacks.base import Stateful
from lightning_tricks.experiments.outcomes import (
    Config,
    Runner,
    fingerprint,
    forget_files,
    judged_metric,
    run_once,
    study_folder,
)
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


def parse_space(specs: Sequence[str]) -> Space:
    """Read `key=a,b,c`, `key=low..high` and `key=log:low..high`. Choices stay text for the parser.

    >>> parse_space(["model.mixup=0,0.2"])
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

    def __init__(self, trial: optuna.Trial, metric: str, sign: int) -> None:
        self.trial, self.metric, self.sign, self.validations = trial, metric, sign, 0

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if not trainer.sanity_checking and self.metric in trainer.callback_metrics:
            self.validations += 1
            self.trial.report(
                self.sign * float(trainer.callback_metrics[self.metric]), self.validations
            )
            if self.trial.should_prune() and not trainer.should_stop:
                raise optuna.TrialPruned

    def saved_state(self) -> dict[str, Any]:
        return {"validations": self.validations}

    def restore_state(self, state: dict[str, Any]) -> None:
        self.validations = state["validations"]


class Search:
    """A study whose journal is named after its base config and its space, and so resumes.

    The base config is run first, both to learn its metric and to have something to beat.
    """

    def __init__(
        self, runner: Runner, space: Space, sampler: str, metric: str | None, mode: str | None
    ) -> None:
        forget_files()
        optuna.logging.set_verbosity(optuna.logging.ERROR)
        self.runner, self.space, self.sampler = runner, space, sampler
        for key, kind in space.items():
            for value in getattr(kind, "choices", None) or (kind.low, kind.high):  # type: ignore[attr-defined]
                self.config({key: value})
        base = self.config({})
        self.folder = study_folder(runner, base, "tune")
        if is_remote(self.folder):
            raise ValueError("A search appends to its journal, so default_root_dir must be local.")
        outcome, _ = run_once(runner, base, self.folder)
        self.metric, self.mode = judged_metric(outcome, metric, mode)
        self.base_value, self.sign = outcome.value(self.metric), 1 if self.mode == "max" else -1
        identity = json.dumps([fingerprint(base), repr(space), sampler, self.metric, self.mode])
        name = hashlib.sha256(identity.encode()).hexdigest()[:12]
        storage = JournalStorage(JournalFileBackend(str(self.folder / f"journal_{name}.log")))
        self.study = optuna.create_study(
            storage=storage, study_name=name, direction="maximize", load_if_exists=True
        )

    def config(self, values: dict[str, Any]) -> Config:
        return self.runner.resolve([f"--{key}={value}" for key, value in values.items()])

    def finished(self) -> list[FrozenTrial]:
        return self.study.get_trials(False, (TrialState.COMPLETE, TrialState.PRUNED))

    def run(self, trials: int | None, prune: bool, tell: Callable[[str], None] = print) -> None:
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
        # A sampler that began again with its first seed would repeat its first trials.
        study.sampler = SAMPLERS[self.sampler](len(study.trials))
        study.pruner = optuna.pruners.MedianPruner(4, 2) if prune else optuna.pruners.NopPruner()
        while (number := len(self.finished()) + 1) <= (trials := trials or 20):
            tell(f"[{number}/{trials}] {self._try(study.ask(self.space))}")

    def _try(self, trial: optuna.Trial) -> str:
        settings = " ".join(
            f"{k}={v:.4g}" if isinstance(v, float) else f"{k}={v}" for k, v in trial.params.items()
        )
        pruning = Pruning(trial, self.metric, self.sign)
        try:
            outcome, _ = run_once(self.runner, self.config(trial.params), self.folder, [pruning])
        except optuna.TrialPruned:
            self.study.tell(trial, state=TrialState.PRUNED)
            return f"{settings}: pruned"
        value = outcome.value(self.metric)
        lost = outcome.diverged or not math.isfinite(value)
        self.study.tell(trial, -math.inf if lost else self.sign * value)
        return f"{settings}: {'diverged' if lost else f'{value:.4g}'}"

    def best(self) -> tuple[dict[str, Any], float]:
        """Return the best trial's settings and score."""
        trial = self.study.best_trial
        if trial.value is None or not math.isfinite(trial.value):
            raise FloatingPointError("Every trial diverged. Search lower learning rates.")
        return trial.params, self.sign * trial.value

    def best_yaml(self) -> str:
        return yaml.safe_dump(self.config(self.best()[0]), sort_keys=False, allow_unicode=True)
