"""Getting the outcome of each variant on each seed with as little training as will do."""

import json
import math
import os
import sys
import time
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from lightning_tricks.experiments.engine.digests import Description, Variables
from lightning_tricks.experiments.engine.inputs import loaded_code
from lightning_tricks.experiments.engine.jobs import Job
from lightning_tricks.experiments.engine.judging import judged_metric
from lightning_tricks.experiments.engine.jumping import remove_states
from lightning_tricks.experiments.engine.plan import BRANCHES, Plan
from lightning_tricks.experiments.engine.pools import Failure, Pool, Workers
from lightning_tricks.experiments.engine.record import Weights
from lightning_tricks.experiments.engine.shortcuts import Shortcuts
from lightning_tricks.experiments.engine.signals import raise_if_stopped, stopping_on_signals
from lightning_tricks.experiments.engine.store import Outcome, Store
from lightning_tricks.experiments.engine.subject import LostRunError, Subject, Variant
from lightning_tricks.storage.paths import as_path, is_remote

ATTEMPTS = 3
Task = tuple[Variant, int]


class Trainings(ExitStack):
    """The engine of `ablate` and `tune`. Use it in a `with` block.

    Args:
        subject: What to train.
        folder: Where to keep the outcomes, or None to keep none.
        metric: The one to judge by; by default as the first run suggests.
        mode: Whether its `min` or its `max` is best.
        weights: Which to judge; by default those that a run ships.
        workers: How many runs may go side by side.
        slurm: The options of `sbatch`, to run on a cluster.
        seconds: After which no run is started.
        shares_numbers: Whether variants share their random numbers, or else run as they are.
        tell: Takes a line about each run.

    Attributes:
        outcomes: By variant and seed.
        is_judged: Whether a run has settled `metric` and `mode`.
        calls: How often training was started.
        notes: What the user should know of how the runs were made.
    """

    def __init__(
        self,
        subject: Subject,
        folder: Path | None,
        metric: str | None = None,
        mode: str | None = None,
        weights: Weights | None = None,
        workers: int = 1,
        slurm: Mapping[str, Any] | None = None,
        seconds: float | None = None,
        shares_numbers: bool = True,
        tell: Callable[[str], None] = print,
    ) -> None:
        super().__init__()
        if mode not in (None, "min", "max"):
            raise ValueError(f"mode must be min or max, not {mode!r}")
        if weights not in (None, "best", "last"):
            raise ValueError(f"weights must be best or last, not {weights!r}")
        self.subject = subject
        self.base = subject.base()
        self.store = Store(folder) if folder else None
        self.metric = metric
        self.mode = mode
        self.tell = tell
        self.outcomes: dict[Task, Outcome] = {}
        self.calls = 0
        self.notes: list[str] = []
        self.pool = _pool(subject, folder, workers, slurm)
        self._plan = Plan(weights=weights, shares_numbers=shares_numbers)
        self._plan.is_parallel = self.pool.limit > 1
        self._deadline = time.monotonic() + (math.inf if seconds is None else seconds)
        self.is_judged = False
        self._keys: dict[Variant, str] = {}
        self._variables: dict[Variant, Variables] = {}
        self._shortcuts = Shortcuts(self.notes)
        self._from_the_start: set[Task] = set()
        self._losses: Counter[Task] = Counter()
        self._scratch: Path | None = None

    def __enter__(self) -> "Trainings":
        self.enter_context(stopping_on_signals())
        self.callback(self.pool.close)
        if self.store and not self.subject.is_own_process:
            loaded_code()
        return self

    @property
    def is_out_of_time(self) -> bool:
        return time.monotonic() >= self._deadline

    def key(self, variant: Variant) -> str:
        """Return a digest of all that decides a variant's runs, but for files and variables."""
        if variant not in self._keys and not self.store:
            self._keys[variant] = str(len(self._keys))
        if variant not in self._keys:
            identity = self.subject.identity(variant)
            # These decide which file a relative path or an import finds.
            places = sys.version, sys.prefix, os.environ.get("PYTHONPATH"), Path.cwd()
            manner = self._plan.weights, self._plan.shares_numbers
            self._keys[variant] = Description((identity, places, manner)).digest
            self._variables[variant] = Variables(identity)
        return self._keys[variant]

    def value(self, variant: Variant, seed: int) -> float:
        record = self.outcomes[variant, seed].record
        return record.value(self.metric or "")

    def gather(self, tasks: Iterable[Task]) -> None:
        """Put these into `outcomes`, as far as time allows. They start in the order given."""
        waiting = [task for task in tasks if task not in self.outcomes]
        for variant, _ in waiting:
            self.key(variant)
        waiting = [task for task in waiting if not self._recall(task)]
        running: list[Job] = []
        while True:
            raise_if_stopped()
            waiting[:] = [task for task in waiting if not self._take_from_base(task)]
            while len(running) < self.pool.limit and (job := self._next_job(waiting, running)):
                running.append(job)
                self.pool.start(job)
            if not running:
                return
            for job, result in self.pool.finished():
                running.remove(job)
                if not self._take(job, result):
                    waiting.insert(0, (job.variant, job.seed))

    def alone(self, variant: Variant, seed: int, observers: Sequence[Any] = ()) -> Outcome:
        """Run a variant by itself. The observers are callbacks that may only stop it."""
        task = variant, seed
        is_done = task in self.outcomes or self._recall(task)
        while not is_done:
            job = self._job(task, replace(self._plan, observers=observers))
            self.pool.start(job)
            while not (ended := self.pool.finished()):
                raise_if_stopped()
            is_done = self._take(*ended[0])
        return self.outcomes[task]

    def remove_branch_points(self) -> None:
        for (variant, _), outcome in self.outcomes.items():
            if variant is self.base and outcome.folder and outcome.record.branch_points:
                remove_states(as_path(outcome.folder) / BRANCHES)

    def _recall(self, task: Task) -> bool:
        variant, seed = task
        outcome = self.store.read(self.key(variant), seed) if self.store else None
        if outcome is None or not self._variables[variant].are_as(outcome.variables):
            return False
        return self._accept(task, outcome)

    def _take(self, job: Job, result: Outcome | Failure) -> bool:
        """Take in how a job ended, and tell whether its task is done."""
        task = job.variant, job.seed
        if isinstance(result, Failure):
            self._count_loss(task, result.as_error())
            return False
        self.calls += result.calls
        if self.store:
            self._forget_tallies(job, result, self.store)
        self._shortcuts.review(job.variant, job.plan, result.record)
        return self._accept(task, result)

    def _count_loss(self, task: Task, error: BaseException) -> None:
        if not isinstance(error, LostRunError):
            raise error
        self.calls += 1
        self._losses[task] += 1
        run = f"{task[0].name}, seed {task[1]}"
        if self._losses[task] == ATTEMPTS:
            raise OSError(
                f"{run} was lost {ATTEMPTS} times: {error}. Has it enough memory and time?"
            )
        self.tell(f"{run}: starting again, since {error}")

    def _forget_tallies(self, job: Job, outcome: Outcome, store: Store) -> None:
        for variables in self._variables.values():
            variables.forget_tallies()
        if outcome.variables != self._variables[job.variant].digests:
            outcome.variables = dict(self._variables[job.variant].digests)
            store.write(job.key, job.seed, outcome)

    def _accept(self, task: Task, outcome: Outcome) -> bool:
        """Take an outcome, unless it lacks epochs that the code after `fit` may have looked at."""
        record = outcome.record
        if not (self.is_judged or record.diverged):
            self.metric, self.mode = judged_metric(record, self.metric, self.mode)
            self.is_judged = True
        if record.jumped_to and not record.shows_in_validation(self.metric or ""):
            self._from_the_start.add(task)
            return False
        self.outcomes[task] = outcome
        value = self.value(*task)
        ways = {
            "in the base's run": record.rode,
            f"from epoch {record.jumped_to} on": record.jumped_to,
            "cached": outcome.is_cached,
        }
        how = "".join(f" ({way})" for way, holds in ways.items() if holds)
        shown = "diverged" if math.isnan(value) else f"{value:.4g}"
        self.tell(f"{task[0].name}, seed {task[1]}: {shown}{how}")
        return True

    def _take_from_base(self, task: Task) -> bool:
        variant, seed = task
        base = self.outcomes.get((self.base, seed))
        if base is None or variant is self.base:
            return False
        record = self._shortcuts.ridden(variant, self.key(variant), base.record, self.metric or "")
        return record is not None and self._accept(task, replace(base, record=record))

    def _next_job(self, waiting: list[Task], running: list[Job]) -> Job | None:
        """Return the job of the first task that can start."""
        if self.is_out_of_time:
            return None
        base_jobs = {job.seed: job for job in running if job.variant is self.base}
        for task in waiting:
            variant, seed = task
            if variant is self.base or self._shortcuts.rider(variant):
                # A base from the cache is trained again for the riders that it did not have.
                if seed not in base_jobs:
                    return self._base_job(seed, waiting)
            elif plan := self._plan_of(task, base_jobs.get(seed)):
                waiting.remove(task)
                return self._job(task, plan)
        return None

    def _base_job(self, seed: int, waiting: list[Task]) -> Job:
        task = self.base, seed
        if task in waiting:
            waiting.remove(task)
        others = {self.key(variant): variant for variant, other in waiting if other == seed}
        plan = self._shortcuts.carrying(self._plan, others)
        if plan.late_variants and not self.store:
            plan.folder = self._scratch_folder() / str(seed)
        if self.pool.limit > 1:
            plan.announcement = self._scratch_folder() / f"{seed}.json"
        return self._job(task, plan)

    def _plan_of(self, task: Task, base_job: Job | None) -> Plan | None:
        """Return a variant's plan, or None while it has to wait for the base."""
        variant, seed = task
        base = self.outcomes.get((self.base, seed))
        if self._shortcuts.branches(variant) and task not in self._from_the_start:
            if base is None or base_job:
                return None
            return self._shortcuts.branching(self._plan, variant, base, self.metric or "")
        if variant.tricks is not None:
            return replace(self._plan)
        if base:
            return replace(self._plan, generators=base.record.generators)
        announcement = base_job and base_job.plan.announcement
        if announcement and announcement.exists():
            return replace(self._plan, generators=json.loads(announcement.read_bytes()))
        return None

    def _job(self, task: Task, plan: Plan) -> Job:
        variant, seed = task
        job = Job(variant, seed, self.key(variant), replace(plan, callbacks=variant.callbacks))
        if self.store:
            job.folder = self.store.folder
            job.variables = dict(self._variables[variant].digests)
            job.may_resume = task not in self._from_the_start
        return job

    def _scratch_folder(self) -> Path:
        if self._scratch is None:
            # A cluster's nodes see the study's folder, and may not see this machine's own.
            parent = self.store.folder if self.store and not is_remote(self.store.folder) else None
            if parent:
                parent.mkdir(parents=True, exist_ok=True)
            self._scratch = Path(self.enter_context(TemporaryDirectory(prefix=".", dir=parent)))
        return self._scratch


def _pool(
    subject: Subject, folder: Path | None, workers: int, slurm: Mapping[str, Any] | None
) -> Pool:
    if workers < 1:
        raise ValueError(f"workers must be at least 1, not {workers}")
    if slurm is None:
        return Workers(subject, workers) if workers > 1 else Pool(subject)
    if folder is None or is_remote(folder):
        raise ValueError("A study on SLURM needs a folder on a disk that the nodes see.")
    from lightning_tricks.experiments.engine.slurm import Slurm

    return Slurm(subject, folder / "slurm", slurm, workers)
