"""Where jobs run: in this process, or side by side in others on this machine."""

import multiprocessing
import os
import signal
import sys
import traceback
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from multiprocessing.connection import wait
from typing import Any

import cloudpickle
import loky
import torch

from lightning_tricks.experiments.engine.jobs import Job, perform
from lightning_tricks.experiments.engine.signals import stopping_on_signals
from lightning_tricks.experiments.engine.store import Outcome
from lightning_tricks.experiments.engine.subject import LostRunError, Subject

SECONDS_TO_STOP = 5
SECONDS_BETWEEN_LOOKS = 0.05


class WorkerTracebackError(Exception):
    """Shows where an error was raised in another process."""

    remote_files: Sequence[str] = ()


@dataclass
class Failure:
    """An error on its way from another process."""

    error: BaseException
    text: str = ""
    files: Sequence[str] = ()

    @classmethod
    def of(cls, error: BaseException) -> "Failure":
        text = "".join(traceback.format_exception(error))
        files = [frame.filename for frame in traceback.extract_tb(error.__traceback__)]
        try:
            error = cloudpickle.loads(cloudpickle.dumps(error))
        except Exception:
            error = RuntimeError(repr(error))
        return cls(error, text, files)

    def as_error(self) -> BaseException:
        if self.text:
            self.error.__cause__ = cause = WorkerTracebackError(f"\n{self.text}")
            cause.remote_files = self.files
        return self.error


Result = Outcome | Failure


def attempt(subject: Subject | bytes, job: bytes) -> Result:
    """Do a job that was sent from another process. Even unpacking it runs the user's code."""
    try:
        unpacked = cloudpickle.loads(subject) if isinstance(subject, bytes) else subject
        return perform(unpacked, cloudpickle.loads(job))
    except Exception as error:
        return Failure.of(error)


def lost(reason: str) -> Failure:
    return Failure(LostRunError(reason))


class Pool:
    """Runs one job after another in this process.

    Attributes:
        size: How many jobs are worth having at once.
        limit: How many it takes at once.
    """

    size = 1
    limit: float = 1

    def __init__(self, subject: Subject) -> None:
        self.subject = subject
        self._waiting: list[Job] = []

    def start(self, job: Job) -> None:
        self._waiting.append(job)

    def finished(self) -> list[tuple[Job, Result]]:
        """Wait a little, and return the jobs that have ended."""
        job = self._waiting.pop()
        try:
            return [(job, perform(self.subject, job))]
        except LostRunError as error:
            return [(job, Failure(error))]

    def close(self) -> None:
        """Stop whatever still runs."""


@dataclass
class _Worker:
    process: Any
    connection: Any
    job: Job | None = None


class Workers(Pool):
    """Processes that each have one GPU, if there are any, and a share of the cores."""

    def __init__(self, subject: Subject, size: int) -> None:
        super().__init__(subject)
        self.size = self.limit = size
        self._workers: dict[int, _Worker] = {}

    def start(self, job: Job) -> None:
        busy = {slot for slot, worker in self._workers.items() if worker.job}
        slot = min(set(range(self.size)) - busy)
        if slot not in self._workers:
            self._workers[slot] = self._new_worker(slot)
        worker = self._workers[slot]
        worker.job = job
        # A worker that has died is noticed when it gives no answer.
        with suppress(BrokenPipeError):
            worker.connection.send_bytes(cloudpickle.dumps(job))

    def _new_worker(self, slot: int) -> _Worker:
        environment = worker_environment(slot, self.size)
        ours, theirs = multiprocessing.Pipe()
        # A fork saves the seconds of importing torch, but CUDA and OpenMP do not survive one.
        if sys.platform == "linux" and environment == {"OMP_NUM_THREADS": "1"}:
            others = [ours, *(worker.connection for worker in self._workers.values())]
            context: Any = multiprocessing.get_context("fork")
            process = context.Process(
                target=_serve, args=(self.subject, theirs, environment, others)
            )
        else:
            # Unlike `spawn`, this does not run the user's main program again.
            arguments = cloudpickle.dumps(self.subject), theirs, environment, ()
            context = loky.backend.get_context("loky")
            process = context.Process(target=_serve, args=arguments, env=environment)
        process.start()
        theirs.close()
        return _Worker(process, ours)

    def finished(self) -> list[tuple[Job, Result]]:
        wait(
            [worker.connection for worker in self._workers.values() if worker.job],
            SECONDS_BETWEEN_LOOKS,
        )
        ended = []
        for slot, worker in list(self._workers.items()):
            is_alive = worker.process.is_alive()
            if worker.job and (worker.connection.poll() or not is_alive):
                result = _answer(worker)
                ended.append((worker.job, result or lost("its worker was killed")))
                worker.job = None
                is_alive = is_alive and result is not None
            if not is_alive:
                _stop([self._workers.pop(slot)])
        return ended

    def close(self) -> None:
        _stop(list(self._workers.values()))
        self._workers = {}


def _answer(worker: _Worker) -> Result | None:
    with suppress(EOFError, OSError):
        if worker.connection.poll():
            return cloudpickle.loads(worker.connection.recv_bytes())
    return None


def _stop(workers: list[_Worker]) -> None:
    for worker in workers:
        worker.connection.close()
        if worker.job:
            worker.process.terminate()
    for worker in workers:
        worker.process.join(SECONDS_TO_STOP)
        if worker.process.is_alive():
            os.kill(worker.process.pid, getattr(signal, "SIGKILL", signal.SIGTERM))
            worker.process.join()


def worker_environment(slot: int, workers: int) -> dict[str, str]:
    """Return the variables that give a worker its GPU and its threads."""
    threads = min(torch.get_num_threads(), loky.cpu_count() // workers)
    environment = {"OMP_NUM_THREADS": str(max(1, threads))}
    if count := torch.cuda.device_count():
        visible = os.environ.get("CUDA_VISIBLE_DEVICES")
        devices = visible.split(",")[:count] if visible else list(map(str, range(count)))
        environment["CUDA_VISIBLE_DEVICES"] = devices[slot % count]
    return environment


def _serve(
    subject: Any, connection: Any, environment: dict[str, str], others: Sequence[Any]
) -> None:
    """Do jobs until the driver closes the pipe, or dies."""
    for other in others:
        other.close()
    os.environ.update(environment)
    torch.set_num_threads(int(environment["OMP_NUM_THREADS"]))
    if isinstance(subject, bytes):
        # The run's loaders start their workers in the platform's way, and not in loky's.
        multiprocessing.set_start_method(None, force=True)
        subject = cloudpickle.loads(subject)
    with suppress(EOFError, OSError, KeyboardInterrupt, SystemExit), stopping_on_signals():
        while True:
            result = attempt(subject, connection.recv_bytes())
            connection.send_bytes(cloudpickle.dumps(result))
