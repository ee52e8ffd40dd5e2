"""The callbacks that a study adds to one run."""

import copy
import json
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from lightning.pytorch import LightningModule, Trainer

from lightning_tricks.callbacks.base import Callback
from lightning_tricks.callbacks.data_position import current_draws
from lightning_tricks.core.namespaces import has_class
from lightning_tricks.experiments.engine.branching import Branch, BranchPoints
from lightning_tricks.experiments.engine.digests import digest
from lightning_tricks.experiments.engine.jumping import Jump, Trail, Waypoints
from lightning_tricks.experiments.engine.record import Record, Weights
from lightning_tricks.experiments.engine.referee import Referee
from lightning_tricks.experiments.engine.riding import Rider
from lightning_tricks.experiments.engine.streams import (
    Closer,
    Opener,
    plain_generators,
    take_over_generators,
)
from lightning_tricks.optim.weight_store import checksum
from lightning_tricks.storage.files import write_text

#: The folder, in a run's, of the states from which variants branch off.
BRANCHES = "branches"
#: Where a class of callbacks is called among the others, which have 0.
RANKS = {
    "BatchSizeFinder": -6,
    "LearningRateFinder": -6,
    "Conductor": -5,
    "Jump": -4,
    "BranchPoints": -3,
    "Waypoints": -3,
    "Opener": -1,
    "Referee": 1,
    "Closer": 2,
    "Reporter": 2,
    "ExactResume": 3,
    "Checkpoint": 4,
}


@dataclass
class Plan:
    """What to add to a run's Trainer.

    Attributes:
        callbacks: The variant's own.
        observers: Further callbacks, which are not copied.
        weights: Which to judge.
        shares_numbers: Whether to keep the data's random numbers apart from the model's.
        riders: The variants to score on the way, by their keys.
        late_variants: The tricks of each variant that will branch off this run.
        late_tricks: This variant's, if it branches off the `trail`.
        trail: The states of the base's run, or of this one before it was killed.
        generators: Those of the base's run at the start of its fit.
        announcement: Where to write this run's, for the variants that wait for them.
        folder: The run's folder, if it has one.
        leaves_waypoints: Whether to save states from which a killed run goes on.
        is_parallel: Whether other runs may write to the working folder at the same time.
    """

    callbacks: Sequence[Any] = ()
    observers: Sequence[Any] = ()
    weights: Weights | None = None
    shares_numbers: bool = True
    riders: dict[str, Rider] = field(default_factory=dict)
    late_variants: Sequence[Sequence[Any]] = ()
    late_tricks: Sequence[Any] = ()
    trail: Trail | None = None
    generators: dict[str, Any] | None = None
    announcement: Path | None = None
    folder: Path | None = None
    leaves_waypoints: bool = False
    is_parallel: bool = False

    def new_callbacks(self, record: Record, is_own_process: bool = False) -> list[Any]:
        """Return callbacks for one Trainer, which fill the record."""
        riders = copy.deepcopy(self.riders)
        given = copy.deepcopy(list(self.callbacks))
        given += [rider.averager for rider in riders.values() if rider.averager]
        added = [
            Conductor(self, given, record, is_own_process),
            Referee(record, riders, self.weights),
        ]
        if self.shares_numbers:
            opener = Opener()
            added += [opener, Closer(opener.close)]
        if self.trail and self.late_tricks:
            added.append(Branch(self.late_tricks, self.trail, record))
        elif self.trail:
            added.append(Jump(self.trail, record))
        if self.folder and self.late_variants:
            added.append(BranchPoints(self.late_variants, self.folder / BRANCHES, record))
        if self.folder and self.leaves_waypoints:
            added.append(Waypoints(self.folder, record))
        return [*given, *self.observers, *added]


def _rank(callback: Any) -> int:
    return next((rank for name, rank in RANKS.items() if has_class(callback, name)), 0)


class Conductor(Callback):
    """Puts a Trainer's callbacks in order, and starts its fit as the base's started."""

    def __init__(self, plan: Plan, given: list[Any], record: Record, is_own_process: bool) -> None:
        self.plan = plan
        self.given = given
        self.record = record
        self.is_own_process = is_own_process

    def setup(self, trainer: Any, pl_module: LightningModule, stage: str) -> None:
        if trainer.progress_bar_callback:
            trainer.progress_bar_callback.disable()
        if stage != "fit":
            return
        if trainer.world_size > 1 and not self.is_own_process:
            raise ValueError(
                "A study of a function runs on one device. Give the Trainer devices=1, and use "
                "the others with workers=N."
            )
        if lost := [c for c in self.given if c not in trainer.callbacks]:
            raise ValueError(
                f"The variant's {type(lost[0]).__name__} is not among the Trainer's callbacks. If "
                "the module's configure_callbacks replaces it, vary that through a setting."
            )
        shown = [
            callback for callback in trainer.callbacks if not has_class(callback, "ModelSummary")
        ]
        trainer.callbacks = sorted(shown, key=_rank)
        if self.plan.is_parallel and self.plan.folder:
            # Two runs may take the same `version_N`, and would then test each other's checkpoints.
            for saver in trainer.checkpoint_callbacks:
                if getattr(saver, "dirpath", "") is None:
                    saver.dirpath = str(self.plan.folder / "checkpoints")

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self.record.fits or trainer.ckpt_path or trainer.world_size > 1:
            return
        # A variant with other layers has drawn other numbers for them.
        if self.plan.generators:
            take_over_generators(self.plan.generators)
            return
        self.record.generators = plain_generators()
        if self.plan.announcement:
            write_text(self.plan.announcement, json.dumps(self.record.generators))

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if not self.record.beginning:
            self.record.beginning = digest([checksum(pl_module), current_draws(trainer)])
