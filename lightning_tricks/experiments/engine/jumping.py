"""Moving any fit to the start of a later epoch, from a state that another fit saved there.

The fit then trains that one epoch, and must be where the other was, bit for bit. Otherwise it has
state that no checkpoint holds, and is trained from the start.
"""

import json
import pickle
import time
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch import LightningModule, Trainer

from lightning_tricks.callbacks.averaging.tracking import WeightTracker
from lightning_tricks.callbacks.base import Callback, callbacks_of
from lightning_tricks.callbacks.data_position import current_draws, restore_draws
from lightning_tricks.callbacks.progress import timers
from lightning_tricks.core.namespaces import has_class
from lightning_tricks.experiments.engine.digests import digest
from lightning_tricks.experiments.engine.record import Record
from lightning_tricks.optim.weight_store import checksum
from lightning_tricks.storage.files import replacing, write_json

STATE_FILES = "before_epoch_*.pt"
WAYPOINT = "waypoint.json"
SECONDS_BETWEEN_WAYPOINTS = 30.0


class OffTrackError(Exception):
    """A fit that took over from another did not go as that one did."""


@dataclass
class Trail:
    """Where a fit left its states, and its `position` an epoch after each."""

    folder: Path
    positions: dict[str, dict[str, str]]

    @classmethod
    def of_waypoint(cls, folder: Path) -> "Trail | None":
        file = folder / WAYPOINT
        return cls(folder, json.loads(file.read_bytes())) if file.exists() else None


def state_file(folder: Path, epoch: int) -> Path:
    return folder / STATE_FILES.replace("*", str(epoch))


def remove_states(folder: Path) -> None:
    for file in folder / WAYPOINT, *folder.glob(STATE_FILES):
        file.unlink(missing_ok=True)


def _stateful_parts(trainer: Trainer) -> dict[str, Any]:
    parts: dict[str, Any] = {
        "module": trainer.lightning_module,
        "precision": trainer.precision_plugin,
    }
    parts |= {f"optimizer {i}": optimizer for i, optimizer in enumerate(trainer.optimizers)}
    parts |= {f"scheduler {i}": c.scheduler for i, c in enumerate(trainer.lr_scheduler_configs)}
    if data := getattr(trainer, "datamodule", None):
        parts["data"] = data
    for callback in trainer.callbacks:  # type: ignore[attr-defined]
        # The state of these names the other run's files.
        if not has_class(callback, "Checkpoint", "RunRecord"):
            parts[callback.state_key] = callback
    return parts


def save_state(trainer: Trainer, file: Path) -> None:
    states = {name: part.state_dict() for name, part in _stateful_parts(trainer).items()}
    content = {"parts": states, "loop": trainer.fit_loop.state_dict()}
    with replacing(file) as path:
        torch.save(content | {"draws": current_draws(trainer)}, path)


def position(trainer: Trainer) -> dict[str, str]:
    """Return digests of what decides how the fit goes on, and of each average."""
    module = trainer.lightning_module
    numbers = {k: v for k, v in vars(module).items() if isinstance(v, int | float) and k[0] != "_"}
    rates = [group["lr"] for optimizer in trainer.optimizers for group in optimizer.param_groups]
    fit = digest([checksum(module), [*module.buffers()], numbers, rates, current_draws(trainer)])
    averages = {
        tracker.state_key: digest(dict(sorted(tracker.state_dict().get("average", {}).items())))
        for tracker in callbacks_of(trainer, WeightTracker)
    }
    return averages | {"fit": fit}


class Jump(Callback):
    """Jumps at the start of a fit, by default to the trail's last state."""

    #: The keys of the callbacks that keep their own state.
    spared: Collection[str] = ()

    def __init__(self, trail: Trail, record: Record) -> None:
        self.trail = trail
        self.record = record

    def destination(self, trainer: Trainer) -> int:
        """Return the epoch at which the fit must be where the other was."""
        return max(map(int, self.trail.positions))

    def on_train_epoch_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        epoch = self.destination(trainer)
        expected = self.trail.positions.get(str(epoch))
        file = state_file(self.trail.folder, epoch - 1)
        if self.record.fits > 1 or not expected:
            return
        if trainer.current_epoch == 0 and file.exists():
            self._jump(trainer, file)
            self.record.jumped_to = epoch - 1
        is_due = trainer.current_epoch == epoch and self.record.jumped_to
        reached = position(trainer) if is_due else {}
        for name in reached.keys() & expected.keys() - set(self.spared):
            if reached[name] != expected[name]:
                raise OffTrackError

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        is_unchecked = self.record.fits == 1 and trainer.current_epoch <= self.destination(trainer)
        if self.record.jumped_to and is_unchecked:
            raise OffTrackError

    def _jump(self, trainer: Trainer, file: Path) -> None:
        try:
            with file.open("rb") as stream:
                saved = torch.load(stream, "cpu", weights_only=True)
            for name, part in _stateful_parts(trainer).items():
                if isinstance(part, WeightTracker):
                    # It would take the weights that were just loaded for frozen ones that moved.
                    part.find_moving_weights()
                if saved["parts"].get(name) and name not in self.spared:
                    part.load_state_dict(saved["parts"][name])
        except (pickle.UnpicklingError, RuntimeError, ValueError) as error:
            # Such as an optimizer that had gained groups by then.
            raise OffTrackError from error
        # The state is from this very hook, so the loop goes on as one that was never left.
        loop = trainer.fit_loop
        loop.load_state_dict(saved["loop"])
        for inner in loop, loop.epoch_loop, loop.epoch_loop.val_loop:
            inner.on_iteration_done()
        restore_draws(trainer, saved["draws"])


class Waypoints(Callback):
    """Leaves a trail from which a long run goes on after it was killed."""

    def __init__(self, folder: Path, record: Record) -> None:
        self.folder = folder
        self.record = record
        self._saved_at = time.monotonic()
        self._epochs: list[int] = []

    def on_train_epoch_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self.record.fits > 1 or trainer.world_size > 1 or timers(trainer):
            return
        epoch = trainer.current_epoch
        if epoch - 1 in self._epochs:
            write_json(self.folder / WAYPOINT, {str(epoch): position(trainer)})
            for outdated in self._epochs[:-1]:
                state_file(self.folder, outdated).unlink(missing_ok=True)
            self._epochs = self._epochs[-1:]
        if epoch and time.monotonic() - self._saved_at >= SECONDS_BETWEEN_WAYPOINTS:
            save_state(trainer, state_file(self.folder, epoch))
            self._epochs.append(epoch)
            self._saved_at = time.monotonic()
