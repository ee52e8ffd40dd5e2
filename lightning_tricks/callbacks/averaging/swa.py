"""Stochastic weight averaging (Izmailov et al., arXiv 1803.05407)."""

import math
from typing import Any

from lightning.pytorch import LightningModule, Trainer

from lightning_tricks.callbacks.averaging.base import WeightAverage
from lightning_tricks.callbacks.progress import Start, epoch_position, is_past, share_of_wait
from lightning_tricks.callbacks.rates import RateCallback
from lightning_tricks.core.names import Patterns
from lightning_tricks.optim.schedules import swa_rate


class SWA(RateCallback, WeightAverage):
    """Average the weights at the end of every epoch from `start` on, and use that average.

    BatchNorm statistics are recomputed for it whenever it is validated or saved. Without `lr`,
    training goes exactly as it would without this callback.

    Args:
        start: An epoch index (int) or a fraction of the run (float).
        lr: Follow the paper's schedule, which falls from the optimizer's rate to this one between
            50% and 90% of the way to `start` and then stays there.
        lr_min: With `lr`, fall from `lr` to this rate within each epoch that is averaged.
        part: Patterns for the submodules to average, such as `generator`; by default all.
        device: Where to keep the average, such as `cpu`; by default beside the weights.
        serve: Whether validation, checkpoints and the final module use this average. Among
            several that do not say, the one listed last does.
        bn_batches: Most batches to use for BatchNorm statistics; by default an epoch.
    """

    def __init__(
        self,
        start: Start = 0.75,
        lr: float | None = None,
        lr_min: float | None = None,
        part: Patterns | None = None,
        device: str | None = None,
        serve: bool | None = None,
        bn_batches: int | None = None,
    ) -> None:
        if lr is not None and not lr > 0:
            raise ValueError(f"lr must be positive, not {lr}")
        if lr_min is not None and (lr is None or not 0 <= lr_min <= lr):
            raise ValueError(f"lr_min must lie between 0 and lr, but they are {lr_min} and {lr}")
        super().__init__(start, part, device, serve, recompute=True, bn_batches=bn_batches)
        self.lr, self.lr_min, self.sets_rate = lr, lr_min, lr is not None

    def reset(self) -> None:
        super().reset()
        self._last_epoch = -1
        self._trained = False

    def rate(self, trainer: Trainer, batch_idx: int, initial: float) -> float:
        assert self.lr is not None
        progress = share_of_wait(self.start, trainer)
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
        if self._last_epoch == trainer.current_epoch and batch_idx > 0:
            # The epoch was cut short and sampled, but goes on after all.
            self.take_back()
            self._last_epoch = -1
        self._trained = True

    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        super().on_train_batch_end(trainer, pl_module, outputs, batch, batch_idx)
        # Validation and checkpoints come before on_train_epoch_end, and must see this epoch too.
        last_batch = trainer.is_last_batch or batch_idx + 1 == trainer.num_training_batches
        if last_batch or 0 < trainer.max_steps <= trainer.global_step:
            self._end_epoch(trainer)

    def on_validation_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if trainer.should_stop and trainer.state.fn == "fit":
            self._end_epoch(trainer)
        super().on_validation_start(trainer, pl_module)

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._end_epoch(trainer)

    def _end_epoch(self, trainer: Trainer) -> None:
        if self._trained and (
            self.count or is_past(self.start, trainer, trainer.current_epoch + 1)
        ):
            self.add(1 / (self.count + 1))
            self._last_epoch = trainer.current_epoch
        self._trained = False

    def take_back(self) -> None:
        """Remove the live weights, which were added last, from the average."""
        self.count -= 1
        if self.count:
            self.store.move_towards_live(self.store.parameters, -1 / self.count)
        self._stale = True

    def saved_state(self) -> dict[str, Any]:
        return {"last_epoch": self._last_epoch} | super().saved_state()

    def restore_average(self, state: dict[str, Any]) -> None:
        super().restore_average(state)
        self._last_epoch = state["last_epoch"]
