"""Scoring the sets of weights of some runs, and what can be made of them."""

import copy
import math
from collections.abc import Sequence
from functools import reduce
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lightning_tricks.core.metrics import choose_metric, monitored
from lightning_tricks.experiments.compare.evaluation import Evaluator
from lightning_tricks.experiments.compare.rows import Row, matching_scores, per_sample
from lightning_tricks.runs.ensemble_outputs import NoEnsembleError
from lightning_tricks.runs.run import NeedsDataError, Run
from lightning_tricks.storage.described import Described


class Scorer:
    """Scores sets of weights by one metric. The first that it scores decides which.

    Attributes:
        split: The one that chooses: `val`, unless there is only `test`.
        splits: That and, for a module with log-probabilities, also `test`.
        score: The per-sample score that the metric is, or None if it is measured on folds.
        skipped: Why each set that could not be scored was not.
    """

    def __init__(
        self, runs: Sequence[Run], data: Any, metric: str | None, mode: str | None
    ) -> None:
        self.evaluators = {run: Evaluator(run, _data_for(run, data, len(runs))) for run in runs}
        first = self.evaluators[runs[0]]
        present = [split for split in ("val", "test") if first.has(split)]
        if not present:
            raise ValueError(
                f"{runs[0].checkpoint.path} has no validation data. In Python, pass a loader or a "
                "DataModule, as in compare(run, data)."
            )
        self.split = present[0]
        has_samples = all(hasattr(run.model, "log_probabilities") for run in runs)
        self.splits = present if has_samples else present[:1]
        self.metric = metric or ""
        self.mode = mode or ""
        self.score: str | None = None
        self.skipped: dict[str, str] = {}
        self._first: Row | None = None
        self._folds: dict[Run, list[Any]] = {}
        for split in self.splits:
            _keep_shared_samples(list(self.evaluators.values()), split)

    @property
    def sign(self) -> int:
        return 1 if self.mode == "max" else -1

    def row(self, run: Run, name: str, title: str | None = None) -> Row | None:
        """Score one of a run's names, or note why that cannot be done."""
        evaluator = self.evaluators[run]
        try:
            with run.using(name):
                networks = len(run.ensemble.members) if run.ensemble else 1
                row = Row(title or name, {s: evaluator.score(s) for s in self.splits}, networks)
                if self._first is None:
                    self._settle_metric(run, row)
                if networks > 1 and math.isnan(row.metrics.get(self.metric, 0)):
                    raise NoEnsembleError(
                        f"Its {self.metric} is NaN. A loss that forward returns cannot be "
                        "averaged: compute it in the step, from the outputs."
                    )
                self._require_same_samples(run, row)
                self.add_units(row)
                if self.score is None:
                    row.units = self._by_folds(run, row.metrics.get(self.metric, math.nan))
        except (FloatingPointError, NeedsDataError, NoEnsembleError) as error:
            self.skipped[title or name] = str(error).replace(name, title or name)
            return None
        return row

    def add_units(self, row: Row) -> None:
        if self.score:
            row.units = per_sample(row.passes[self.split], self.score)

    def _settle_metric(self, run: Run, row: Row) -> None:
        self._first = row
        done = row.passes[self.split]
        if not done.metrics:
            raise ValueError(f"{type(run.model).__name__} logs nothing in its {self.split} step.")
        monitor = monitored(run.model) or run.checkpoint.monitor
        if monitor and self.split == "test":
            monitor = monitor[0].replace("val", "test", 1), monitor[1]
        if monitor and monitor[0] not in done.metrics:
            monitor = None
        if self.metric and self.metric not in done.metrics:
            raise ValueError(
                f"The module did not log {self.metric}. Choose from {[*done.metrics]}."
            )
        self.metric, self.mode = choose_metric(
            done.metrics, self.metric or None, self.mode or None, monitor, run.model
        )
        score = matching_scores(done).get(self.metric)
        self.score = score if score in ("accuracy", "nll") else None

    def _require_same_samples(self, run: Run, row: Row) -> None:
        assert self._first is not None
        # Data that names its samples was checked by those names. Its pixels may differ by run.
        if hasattr(self.evaluators[run].source, "sample_keys"):
            return
        for split, done in row.passes.items():
            if not math.isclose(done.checksum, self._first.passes[split].checksum, rel_tol=1e-9):
                raise ValueError(
                    f"{row.name} and {self._first.name} got different {split} samples, so their "
                    "scores do not compare. Give the split a seed of its own."
                )

    def _by_folds(self, run: Run, whole: float) -> Tensor | None:
        evaluator = self.evaluators[run]
        if run not in self._folds:
            self._folds[run] = evaluator.folds(self.split)
        try:
            passes = [evaluator.score(self.split, fold) for fold in self._folds[run]]
        except (ArithmeticError, RuntimeError, ValueError):
            # The whole split was scored, so this metric needs more samples than a fold has.
            return None
        values = torch.tensor([done.metrics.get(self.metric, math.nan) for done in passes])
        if not (passes and values.isfinite().all()):
            return None
        # A fold's share of a sum stands for the whole split once it is multiplied up.
        is_sum = abs(values.sum() - whole) < 1e-3 * abs(whole) < abs(values.mean() - whole)
        return values * len(values) if is_sum else values


def _data_for(run: Run, data: Any, runs: int) -> Any:
    """Tell one of our DataModules what a run trained on, and lend the run any DataModule."""
    if isinstance(data, Described):
        data = copy.deepcopy(data) if runs > 1 else data
        run.checkpoint.restore_data(data)
    if hasattr(data, "prepare_data"):
        run.use_data(data)
    return data


def _keep_shared_samples(evaluators: list[Evaluator], split: str) -> None:
    """Leave only the samples that every run holds out, where the data can name them."""
    sources: list[Any] = [evaluator.data for evaluator in evaluators]
    if len(sources) < 2 or not all(hasattr(source, "sample_keys") for source in sources):
        return
    keys = [source.sample_keys(split) for source in sources]
    shared = reduce(np.intersect1d, keys)
    if not all(np.array_equal(own, keys[0]) for own in keys):
        for source in sources:
            source.keep_only(split, shared)
    is_most = 2 * len(shared) >= min(len(np.unique(own)) for own in keys)
    for evaluator, source in zip(evaluators, sources, strict=True):
        same = is_most and np.array_equal(source.sample_keys(split), sources[0].sample_keys(split))
        if evaluator is not evaluators[0] and not (
            same and source.class_names == sources[0].class_names
        ):
            raise ValueError(
                f"{evaluator.run.folder} and {evaluators[0].run.folder} differ in their {split} "
                "images or classes. Compare runs with the same root, val_fraction and split_seed. "
                "A run of format 1 was split by another rule, so it needs a val or test folder."
            )
