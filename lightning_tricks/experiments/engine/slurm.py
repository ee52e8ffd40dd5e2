"""Jobs on a SLURM cluster, through submitit."""

import getpass
import math
import shutil
import subprocess
import sys
import time
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import cloudpickle
import submitit

from lightning_tricks.experiments.engine.jobs import Job
from lightning_tricks.experiments.engine.pools import Pool, Result, attempt, lost
from lightning_tricks.experiments.engine.signals import stopping_on_signals
from lightning_tricks.experiments.engine.subject import Subject
from lightning_tricks.storage.files import write_text

SECONDS_BETWEEN_LOOKS = 0.5
#: The controller is shared, so it is asked less often than the disk.
SECONDS_BETWEEN_QUERIES = 10.0


@dataclass
class _Submitted:
    job: Job
    handle: Any
    #: A shared disk may show the result only a while after the job has left the queue.
    was_missing: bool = False


class Slurm(Pool):
    """Submits each run as a job. A driver that starts again takes over the jobs of a killed one.

    Args:
        subject: What to run.
        folder: For submitit's files. The nodes must see it.
        options: Those of `sbatch`, such as `partition` or `gpus_per_node`.
        limit: The most jobs in the queue at once; 1 for a whole round.
    """

    def __init__(
        self, subject: Subject, folder: Path, options: Mapping[str, Any], limit: int
    ) -> None:
        if not shutil.which("sbatch"):
            raise OSError("There is no sbatch on this machine. Start the study on a login node.")
        super().__init__(subject)
        self.size = limit
        self.limit = limit if limit > 1 else math.inf
        self.folder = folder
        given = {name.replace("_", "-"): value for name, value in options.items()}
        self._executor = submitit.SlurmExecutor(folder)
        # submitit's own default is a limit of five minutes.
        self._executor.update_parameters(
            time=None, job_name=given.pop("job-name", subject.name), additional_parameters=given
        )
        self._submitted: list[_Submitted] = []
        self._queue = _queued_jobs() or set()
        self._asked_at = time.monotonic()

    def start(self, job: Job) -> None:
        note = self.folder / f"{job.name}.job"
        earlier = note.read_text(encoding="utf-8") if note.exists() else None
        if earlier and earlier in self._queue:
            handle: Any = submitit.SlurmJob(self.folder, earlier)
        else:
            work = cloudpickle.dumps(self.subject), cloudpickle.dumps(job)
            try:
                handle = self._executor.submit(_on_node, sys.path, *work)
            except submitit.core.utils.FailedJobError as error:
                raise ValueError(f"sbatch refused the job: {error}") from error
            write_text(note, handle.job_id)
        self._submitted.append(_Submitted(job, handle))

    def finished(self) -> list[tuple[Job, Result]]:
        time.sleep(SECONDS_BETWEEN_LOOKS)
        if time.monotonic() - self._asked_at >= SECONDS_BETWEEN_QUERIES:
            self._asked_at = time.monotonic()
            queue = _queued_jobs()
        else:
            queue = None
        ended = []
        for submitted in list(self._submitted):
            if result := self._result(submitted, queue):
                self._submitted.remove(submitted)
                self._queue.discard(submitted.handle.job_id)
                ended.append((submitted.job, result))
        return ended

    def _result(self, submitted: _Submitted, queue: set[str] | None) -> Result | None:
        handle = submitted.handle
        has_left = queue is not None and handle.job_id not in queue
        if handle.paths.result_pickle.exists() and not handle.exception():
            return handle.result()
        if has_left and submitted.was_missing:
            return lost(
                f"SLURM's job {handle.job_id} ended without a result. See {handle.paths.stderr}"
            )
        submitted.was_missing |= has_left
        return None

    def close(self) -> None:
        for submitted in self._submitted:
            submitted.handle.cancel(check=False)
        self._submitted = []


def _queued_jobs() -> set[str] | None:
    """Ask `squeue`, since the `sacct` that submitit asks needs a cluster with accounting."""
    command = ["squeue", "--noheader", "--format=%i", f"--user={getpass.getuser()}"]
    answer = subprocess.run(command, capture_output=True, text=True, check=False)
    return None if answer.returncode else set(answer.stdout.split())


def _on_node(paths: list[str], subject: bytes, job: bytes) -> Result:
    sys.path[:0] = [path for path in paths if path not in sys.path]
    with stopping_on_signals():
        return attempt(subject, job)
