"""The base of the callbacks that can set the learning rate."""

from typing import Any

from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.utilities import rank_zero_info
from torch import Tensor
from torch.optim import Optimizer

from lightning_tricks.callbacks.base import Callback
from lightning_tricks.core.namespaces import has_class


class RateCallback(Callback):
    """Overrides the learning rate of each step, without touching the module's schedulers.

    A rate is that of the first optimizer's first group. Other groups keep their ratio to it.
    """

    sets_rate = True

    def rate(self, trainer: Trainer, batch_idx: int, initial: float) -> float | None:
        """Return the rate for a batch, or None to leave it to the module."""
        raise NotImplementedError

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        super().on_fit_start(trainer, pl_module)
        self._factor: float | None = None
        self._initial_rates: dict[tuple[int, int], float] = {}
        if not self.sets_rate:
            return
        rivals = [
            type(callback).__name__
            for callback in trainer.callbacks  # type: ignore[attr-defined]
            if getattr(callback, "sets_rate", False)
            or has_class(callback, "StochasticWeightAveraging")
        ]
        if len(rivals) > 1:
            raise ValueError(f"{' and '.join(rivals)} each set the learning rate. Keep only one.")
        if trainer.lr_scheduler_configs:
            rank_zero_info(f"{rivals[0]} overrides the module's learning-rate schedule.")
        # Now, before a resumed run restores the rates that were in force when it was saved.
        if not self._groups(trainer)[0][1] > 0:
            raise ValueError(f"{rivals[0]} needs a positive learning rate in the first optimizer.")

    def _groups(self, trainer: Trainer) -> list[tuple[dict[str, Any], float]]:
        """Pair each parameter group with its initial rate. Fine-tuning may add groups later."""
        pairs = []
        for outer, optimizer in enumerate(trainer.optimizers):
            for inner, group in enumerate(optimizer.param_groups):
                if (outer, inner) not in self._initial_rates:
                    peak = group.get("max_lr") or group.get("initial_lr", group["lr"])
                    self._initial_rates[outer, inner] = float(peak)
                pairs.append((group, self._initial_rates[outer, inner]))
        return pairs

    def on_train_batch_start(
        self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int
    ) -> None:
        super().on_train_batch_start(trainer, pl_module, batch, batch_idx)
        if self.sets_rate:
            initial = self._initial_rates[0, 0]
            rate = self.rate(trainer, batch_idx, initial)
            self._factor = None if rate is None else rate / initial
            self._set_rates(trainer)

    def on_before_optimizer_step(
        self, trainer: Trainer, pl_module: LightningModule, optimizer: Optimizer
    ) -> None:
        super().on_before_optimizer_step(trainer, pl_module, optimizer)
        # Again, because manual optimization may have stepped a scheduler within the batch.
        self._set_rates(trainer)

    def _set_rates(self, trainer: Trainer) -> None:
        if self._factor is not None:
            for group, initial in self._groups(trainer):
                if isinstance(group["lr"], Tensor):
                    group["lr"].fill_(initial * self._factor)
                else:
                    group["lr"] = initial * self._factor
