"""Letting a trick that starts late take over from the base's run."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from lightning.pytorch import LightningModule, Trainer

from lightning_tricks.callbacks import SWA, FastGeometricEnsemble
from lightning_tricks.callbacks.base import Callback
from lightning_tricks.callbacks.progress import Start, most_epochs, timers
from lightning_tricks.experiments.engine.jumping import (
    Jump,
    Trail,
    position,
    save_state,
    state_file,
)
from lightning_tricks.experiments.engine.record import Record


def _start_of(trick: Any) -> Start | None:
    if type(trick) is FastGeometricEnsemble or (isinstance(trick, SWA) and trick.sets_rate):
        start: object = trick.start
    else:
        start = getattr(trick, "acts_from", None)
    return start if isinstance(start, int | float) else None


def starts_late(tricks: Sequence[Any]) -> bool:
    return bool(tricks) and all(map(_start_of, tricks))


def untouched_epochs(tricks: Sequence[Any], trainer: Trainer) -> int:
    """Return how many epochs some tricks that start late leave as they are."""
    if timers(trainer) or trainer.world_size > 1 or most_epochs(trainer) == float("inf"):
        return 0
    epochs = []
    for trick in tricks:
        start = _start_of(trick) or 0
        wait = start if isinstance(start, int) else int(start * most_epochs(trainer))
        if isinstance(trick, SWA):
            # It holds the first rate for half of its wait, in place of any schedule.
            wait = 0 if trainer.lr_scheduler_configs else wait // 2
        epochs.append(wait)
    return min(epochs)


class BranchPoints(Callback):
    """Saves the base's state for each of some variants, which are lists of tricks."""

    def __init__(self, variants: Sequence[Sequence[Any]], folder: Path, record: Record) -> None:
        self.variants = variants
        self.folder = folder
        self.record = record

    def on_train_epoch_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        epoch = trainer.current_epoch
        starts = {untouched_epochs(tricks, trainer) for tricks in self.variants} - {0, 1}
        if epoch + 1 in starts:
            save_state(trainer, state_file(self.folder, epoch))
        if epoch in starts:
            self.record.branch_points[str(epoch)] = position(trainer)


class Branch(Jump):
    """Takes over from the base's run, if that saved its state for these tricks."""

    def __init__(self, tricks: Sequence[Any], trail: Trail, record: Record) -> None:
        super().__init__(trail, record)
        self.tricks = tricks
        # The base may have had a rider under the same key.
        self.spared = {trick.state_key for trick in tricks}

    def destination(self, trainer: Trainer) -> int:
        return untouched_epochs(self.tricks, trainer)
