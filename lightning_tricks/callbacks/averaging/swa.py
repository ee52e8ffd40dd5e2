"""Stochastic weight averaging (Izmailov et al., arXiv 1803.05407)."""

import math
from typing import Any

from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.utilities import rank_zero_info

from lightning_tricks.callbacks.averaging.base import WeightAverage
from lightning_tricks.callbacks.averaging.starting import AverageStart, Plateau
from lightning_tricks.callbacks.progress import (
    epoch_position,
    epochs_done,
    is_last_batch,
    share_of_run,
    share_of_wait,
    steps_per_epoch,
    timers,
)
from lightning_tricks.callbacks.rates import RateCallback
from lightning_tricks.core.names import Patterns
from lightning_tricks.optim.schedules import swa_rate


class SWA(RateCallback, WeightAverage):
    """Average the weights at the end of every epoch from `start` on, and use that average.

    If the run ends in the epoch in which averaging starts, it averages steps instead.
    BatchNorm statistics are recomputed for it whenever it is validated or saved. Without `lr`,
    training goes exactly as it would without this callback.

    Args:
        start: An epoch index (int) or a fraction of the run (float). With early stopping, choose
            `"plateau"` or a `Plateau`.
        lr: Follow the paper's schedule, which falls from the optimizer's rate to this one between
            50% and 90% of the way to `start` and then stays there.
        lr_min: With `lr`, fall from `lr` to this rate within each epoch that is averaged.
        part: Patterns for the submodules to average, such as `generator`; by default all.
        device: Where to keep the average, such as `cpu`; by default beside the weights.
        serve: Whether validation, checkpoints and the final module use this average. Among
            several that do not say, the one listed last does.
        bn_batches: Most batches to use for BatchNorm statistics; by default an epoch.
        every: Take the weights every so many steps, in place of each epoch's end. Choose it when
            epochs are few and long.
    """

    def __init__(
        self,
        start: AverageStart = 0.75,
        lr: float | None = None,
        lr_min: float | None = None,
        part: Patterns | None = None,
        device: str | None = None,
        serve: bool | None = None,
        bn_batches: int | None = None,
        every: int | None = None,
    ) -> None:
        if every is not None and every < 1:
            raise ValueError(f"every must be positive, not {every}")
        if lr is not None and not lr > 0:
            raise ValueError(f"lr must be positive, not {lr}")
        if lr_min is not None and (lr is None or not 0 <= lr_min <= lr):
            raise ValueError(f"lr_min must lie between 0 and lr, but they are {lr_min} and {lr}")
        super().__init__(start, part, device, serve, recompute=True, bn_batches=bn_batches)
        self.lr = lr
        self.lr_min = lr_min
        self.every = every
        self.sets_rate = lr is not None

    def settings(self) -> dict[str, Any]:
        return super().settings() | ({"every": self.every} if self.every else {})

    def reset(self) -> None:
        super().reset()
        #: The epoch of the last weights that were added.
        self._last_epoch = -1
        #: Whether this epoch has changed the weights since they were last added.
        self._trained = False
        #: What stands in for `every` while the window holds too few epochs.
        self._chosen_every: int | None = None

    def rate(self, trainer: Trainer, batch_idx: int, initial: float) -> float | None:
        assert self.lr is not None
        start = self._start_watch.start
        if not isinstance(start, Plateau):
            progress = share_of_wait(start, trainer)
        elif self._start_watch.on_plateau:
            progress = 1.0
        else:
            return None
        if self.lr_min is None or progress < 1:
            return swa_rate(progress, initial, self.lr)
        done, steps = epoch_position(trainer, batch_idx)
        return self.lr + (self.lr_min - self.lr) * (done + 1) / steps

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        super().on_train_start(trainer, pl_module)
        if self.lr_min is not None and not math.isfinite(trainer.num_training_batches):
            raise ValueError(f"The cyclic rate of {self.label} needs a loader that has a length.")

    def on_train_batch_start(
        self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int
    ) -> None:
        super().on_train_batch_start(trainer, pl_module, batch, batch_idx)
        same_epoch = self._last_epoch == trainer.current_epoch
        if self._chosen_every and not same_epoch and not timers(trainer):
            # There is another epoch after all. The weights are still those of the last one's end.
            self._chosen_every = None
            self.count = 0
            self.add(1)
        elif same_epoch and batch_idx > 0 and self._by_epochs:
            # The epoch was cut short and sampled, but goes on after all.
            self.take_back()
            self._last_epoch = -1
        self._trained = True

    @property
    def _by_epochs(self) -> bool:
        return not (self.every or self._chosen_every)

    def on_step(self, trainer: Trainer, batch_idx: int) -> None:
        if self.count == 0 and self._by_epochs:
            self._choose_steps_if_short(trainer, batch_idx)
        every = self.every or self._chosen_every
        if every and self.steps % every == 0:
            self._add_to_mean(trainer)

    def _choose_steps_if_short(self, trainer: Trainer, batch_idx: int) -> None:
        """Sample by steps if the run will end within this epoch."""
        sized = math.isfinite(trainer.num_training_batches)
        # Within an epoch of unknown length, only its beginning is certain to be over.
        epochs = epochs_done(trainer, batch_idx + 1) if sized else trainer.current_epoch + 1e-6
        share = share_of_run(trainer, epochs)
        in_last_epoch = trainer.current_epoch + 1 == trainer.max_epochs
        ends_here = share > 0 and epochs / share <= trainer.current_epoch + 1 + 1e-9
        if not (in_last_epoch or ends_here) or not self._start_watch.is_past(trainer, epochs):
            return
        if sized:
            steps_left = (epochs / share - epochs) * steps_per_epoch(trainer)
        else:
            steps_left = max(0, trainer.max_steps - trainer.global_step)
        self._chosen_every = self.steps_between_samples(round(steps_left))
        self.steps = 0
        rank_zero_info(
            f"{self.label} has only one epoch's end to average, so it samples by steps "
            f"(every={self._chosen_every})."
        )

    def steps_between_samples(self, steps_left: int) -> int:
        """Return the `every` for a window that is too short for epochs."""
        return 1

    def _add_to_mean(self, trainer: Trainer) -> None:
        self.add(1 / (self.count + 1))
        self._last_epoch = trainer.current_epoch

    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        super().on_train_batch_end(trainer, pl_module, outputs, batch, batch_idx)
        # Validation and checkpoints come before on_train_epoch_end, and must see this epoch too.
        if is_last_batch(trainer, batch_idx) or 0 < trainer.max_steps <= trainer.global_step:
            self._end_epoch(trainer)

    def on_validation_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if trainer.should_stop and trainer.state.fn == "fit":
            self._end_epoch(trainer)
        super().on_validation_start(trainer, pl_module)

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._end_epoch(trainer)
        super().on_train_epoch_end(trainer, pl_module)

    def _end_epoch(self, trainer: Trainer) -> None:
        due = self._trained and self._by_epochs
        if due and self._has_started(trainer, trainer.current_epoch + 1):
            self._add_to_mean(trainer)
        self._trained = False

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        super().on_train_end(trainer, pl_module)
        if self.count == 1:
            self._warn(trainer, "holds a single set of weights. Start earlier, or give every=1.")

    def take_back(self) -> None:
        """Remove the live weights, which were added last, from the average."""
        self.count -= 1
        if self.count:
            self.store.move_towards_live(self.store.parameters, -1 / self.count)
        self.stale = True

    def current_state(self) -> dict[str, Any]:
        own = {"last_epoch": self._last_epoch, "chosen_every": self._chosen_every}
        return own | super().current_state()

    def take_over(self, state: dict[str, Any]) -> None:
        super().take_over(state)
        self._last_epoch = state["last_epoch"]
        self._chosen_every = None if self.every else state.get("chosen_every")
