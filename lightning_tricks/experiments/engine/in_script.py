"""What a study runs inside a script's process, through Lightning's entry points."""

import json
import os
import pickle
import sys
import time
from contextlib import suppress
from dataclasses import asdict
from functools import cache
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout
from lightning.pytorch import LightningModule, Trainer

from lightning_tricks.callbacks.base import Callback
from lightning_tricks.experiments.engine.plan import Plan
from lightning_tricks.experiments.engine.record import Record
from lightning_tricks.storage.files import write_text

FOLDER_VARIABLE = "LIGHTNING_TRICKS_STUDY"
PLAN = "plan.pickle"
REPORT = "record.json"
#: The study holds this lock for as long as it lives.
ALIVE = "alive.lock"
SECONDS_BETWEEN_LOOKS = 2.0


@cache
def _plan(folder: Path) -> Plan:
    # The study wrote this file a moment ago, into a folder that only its user can write to.
    paths, plan = pickle.loads((folder / PLAN).read_bytes())
    sys.path += [path for path in paths if path not in sys.path]
    return pickle.loads(plan)


def callbacks() -> list[Any]:
    """Return the callbacks for a Trainer that the script is making."""
    folder = Path(os.environ[FOLDER_VARIABLE])
    record = Record()
    return [*_plan(folder).new_callbacks(record, True), Reporter(folder / REPORT, record)]


class Reporter(Callback):
    """Carries the record from one Trainer or process to the next, and to the study."""

    def __init__(self, file: Path, record: Record) -> None:
        self.file = file
        self.record = record
        self._looked_at = time.monotonic()

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        if self.file.exists():
            vars(self.record).update(vars(Record.read(json.loads(self.file.read_bytes()))))
        self.record.is_open = True
        self._write(trainer)

    def on_train_batch_end(self, trainer: Trainer, *_: Any) -> None:
        if trainer.is_global_zero and time.monotonic() - self._looked_at > SECONDS_BETWEEN_LOOKS:
            self._looked_at = time.monotonic()
            with suppress(Timeout), FileLock(self.file.with_name(ALIVE), timeout=0):
                sys.exit("The study that started this run was killed.")

    def _write(self, trainer: Trainer, *_: Any, **__: Any) -> None:
        if trainer.is_global_zero:
            write_text(self.file, json.dumps(asdict(self.record)))

    teardown = on_exception = _write
