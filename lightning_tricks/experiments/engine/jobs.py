"""One run of a study, from its folder to its stored outcome. Any process can do one."""

import json
import time
from contextlib import ExitStack, nullcontext
from dataclasses import dataclass, field, replace
from pathlib import Path
from tempfile import TemporaryDirectory

from lightning_tricks.experiments.engine import watcher
from lightning_tricks.experiments.engine.inputs import Opened, loaded_code
from lightning_tricks.experiments.engine.jumping import Trail, remove_states
from lightning_tricks.experiments.engine.plan import Plan
from lightning_tricks.experiments.engine.record import Record
from lightning_tricks.experiments.engine.signals import raise_if_stopped
from lightning_tricks.experiments.engine.store import Outcome, Store
from lightning_tricks.experiments.engine.subject import Subject, Variant
from lightning_tricks.storage.files import claim_folder, write_json
from lightning_tricks.storage.paths import is_remote

ATTEMPT = "attempt.json"
SPOOL = "opened.jsonl"


@dataclass(eq=False)
class Job:
    """A variant on a seed.

    Attributes:
        key: A digest of what decides the variant's runs.
        folder: The study's, or None if nothing is stored.
        variables: Digests of the variables that the run reads.
        may_resume: Whether to go on from where a killed attempt was.
    """

    variant: Variant
    seed: int
    key: str
    plan: Plan
    folder: Path | None = None
    variables: dict[str, str] = field(default_factory=dict)
    may_resume: bool = True

    @property
    def name(self) -> str:
        return f"seed_{self.seed}_{self.key}"


def perform(subject: Subject, job: Job) -> Outcome:
    """Train, and store the outcome, so that it does not matter who is left to hear of it."""
    if job.folder is None:
        return _trained(subject, job, job.plan, None)
    store = Store(job.folder)
    with store.locked(job.key, job.seed), ExitStack() as undo:
        # The job of a driver that was killed may have finished in the meantime.
        found = store.read(job.key, job.seed) if job.may_resume else None
        if found and not found.variables.items() <= job.variables.items():
            found = None
        if found and job.plan.riders.keys() <= found.record.riders.keys():
            return found
        started = time.time()
        folder, plan = _placed(subject, job, store)
        local = Path(undo.enter_context(TemporaryDirectory())) if is_remote(folder) else folder
        spool = local / SPOOL
        spool.touch()
        with nullcontext() if subject.is_own_process else watcher.watching(str(spool)):
            outcome = _trained(subject, job, plan, spool)
        outcome.inputs = store.keep_inputs(_opened(subject, job, store, spool).stamped(started))
        outcome.variables = job.variables
        if found:
            outcome.record.riders = found.record.riders | outcome.record.riders
        store.write(job.key, job.seed, outcome)
        (folder / ATTEMPT).unlink()
        spool.unlink()
        remove_states(folder)
    return outcome


def _opened(subject: Subject, job: Job, store: Store, spool: Path) -> Opened:
    named = subject.named_paths(job.variant)
    return Opened(spool, named, subject.path_hints(), store.folder, subject.is_own_process)


def _trained(subject: Subject, job: Job, plan: Plan, spool: Path | None) -> Outcome:
    record = subject.train(job.variant, job.seed, plan, spool)
    calls = 1
    if record.is_off_track:
        if plan.folder and subject.resumes:
            plan = replace(plan, folder=claim_folder(plan.folder.parent, f"{job.name}_"))
        record = subject.train(job.variant, job.seed, replace(plan, trail=None), spool)
        record.is_off_track = True
        calls = 2
    raise_if_stopped()
    _require_whole(record, job)
    return Outcome(record, str(plan.folder) if plan.folder else None, calls=calls)


def _require_whole(record: Record, job: Job) -> None:
    if record.is_open:
        raise ValueError(
            f"A Trainer of {job.variant.name}, seed {job.seed}, was left before its end, so the "
            "run has no score. Do not catch its errors."
        )
    if record.trained_unseen and not record.returned:
        raise ValueError(
            "Training went on after the last fit that had the study's callbacks. Hand them to the "
            "last Trainer too, or return the score."
        )
    needs_trainer = job.variant.callbacks or not record.returned
    if needs_trainer and not (record.fits or record.diverged):
        raise ValueError(
            "No Trainer trained with the study's callbacks. Hand them on, as in "
            "Trainer(callbacks=[*callbacks, ...]). Without a Trainer, return the score, and vary "
            "only settings."
        )


def _placed(subject: Subject, job: Job, store: Store) -> tuple[Path, Plan]:
    """Give the run the folder of an unfinished attempt at the very same run, or else a new one."""
    plan = replace(job.plan, leaves_waypoints=not subject.resumes)
    wanted = {"riders": sorted(plan.riders), "variables": job.variables}
    for file in store.folder.glob(f"{job.name}_*/{ATTEMPT}") if job.may_resume else ():
        folder = file.parent
        earlier = json.loads(file.read_bytes())
        is_alike = wanted.items() <= earlier.items() and store.is_current(earlier["code"])
        if not (is_alike and (folder / SPOOL).exists()):
            continue
        if _opened(subject, job, store, folder / SPOOL).are_untouched(earlier["started"]):
            if trail := Trail.of_waypoint(folder):
                plan = replace(plan, trail=trail, late_tricks=())
            return folder, replace(plan, folder=folder)
    folder = claim_folder(store.folder, f"{job.name}_")
    code = store.keep_inputs(loaded_code())
    write_json(folder / ATTEMPT, wanted | {"code": code, "started": time.time()})
    return folder, replace(plan, folder=folder)
