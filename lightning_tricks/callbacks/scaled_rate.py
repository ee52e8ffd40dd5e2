"""Changing any module's learning rate from outside."""

import math
from typing import Any, Literal

from lightning.pytorch import LightningModule, Trainer
from torch import Tensor
from torch.optim import Optimizer

from lightning_tricks.callbacks.base import Callback
from lightning_tricks.callbacks.progress import run_position


class ScaledRate(Callback):
    """Multiply the learning rate of every step, on top of any schedule that the module has.

    The rates are put back after each step, so schedulers and checkpoints see the module's own.

    Args:
        factor: Try 0.3 and 3 to learn whether the rate is about right.
        decay: `cosine` also anneals it to zero over the run, for a module without a schedule.
    """

    def __init__(self, factor: float = 1.0, decay: Literal["cosine"] | None = None) -> None:
        if not 0 < factor < math.inf:
            raise ValueError(f"factor must be positive, not {factor}")
        if decay not in (None, "cosine"):
            raise ValueError(f"decay must be 'cosine' or None, not {decay!r}")
        self.factor = factor
        self.decay = decay
        self._now = factor
        self._own: dict[Optimizer, list[float]] = {}
        self._hooks: list[Any] = []

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        for optimizer in trainer.optimizers:
            self._hooks.append(optimizer.register_step_pre_hook(self._scale))
            self._hooks.append(optimizer.register_step_post_hook(self._put_back))

    def on_train_batch_start(
        self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int
    ) -> None:
        if self.decay:
            done, steps = run_position(trainer, batch_idx, "ScaledRate(decay='cosine')")
            self._now = self.factor * (1 + math.cos(math.pi * done / steps)) / 2

    def _scale(self, optimizer: Optimizer, *_: Any) -> None:
        # A subclass's step that calls its parent's runs the hooks twice.
        self._put_back(optimizer)
        self._own[optimizer] = [float(group["lr"]) for group in optimizer.param_groups]
        _set_rates(optimizer, [rate * self._now for rate in self._own[optimizer]])

    def _put_back(self, optimizer: Optimizer, *_: Any) -> None:
        if optimizer in self._own:
            _set_rates(optimizer, self._own.pop(optimizer))

    def teardown(self, *_: Any, **__: Any) -> None:
        for optimizer in list(self._own):
            self._put_back(optimizer)
        while self._hooks:
            self._hooks.pop().remove()

    on_exception = teardown


def _set_rates(optimizer: Optimizer, rates: list[float]) -> None:
    for group, rate in zip(optimizer.param_groups, rates, strict=True):
        if isinstance(group["lr"], Tensor):
            group["lr"].fill_(rate)
        else:
            group["lr"] = rate
