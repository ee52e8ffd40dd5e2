"""Elastic averaging SGD (Zhang, Choromanska and LeCun, arXiv 1412.6651)."""

from typing import Any

import torch
from lightning.pytorch import LightningModule, Trainer
from torch.nn.parallel import DistributedDataParallel

from lightning_tricks.callbacks.averaging.base import WeightAverage
from lightning_tricks.core import shards


class ElasticAveraging(WeightAverage):
    """Let DDP's workers train apart, each tied by a spring to a centre that is the model.

    Every `period` batches, each worker moves by e = a · (weights − centre) towards the centre,
    and the centre by the sum of all e. That is the only exchange; gradients are not shared.
    Validation and checkpoints get the centre. On resume, all workers start as the first one was.

    Args:
        period: Batches between two exchanges.
        strength: a times the number of workers.
        bn_batches: Most batches from which to recompute the centre's BatchNorm statistics.

    Attributes:
        exchanges: How many there have been.
    """

    def __init__(
        self, period: int = 10, strength: float = 0.9, bn_batches: int | None = None
    ) -> None:
        if not (period > 0 and 0 < strength <= 1):
            raise ValueError(
                f"period must be positive and strength in (0, 1]: {period}, {strength}"
            )
        super().__init__(bn_batches=bn_batches)
        self.period = period
        self.strength = strength

    def settings(self) -> dict[str, Any]:
        return {"period": self.period}

    def reset(self) -> None:
        super().reset()
        self._batches = 0

    @property
    def exchanges(self) -> int:
        return max(0, self.count - 1)

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        super().on_train_start(trainer, pl_module)
        wrapped = isinstance(trainer.strategy.model, DistributedDataParallel)
        sharded = any(map(shards.is_sharded, pl_module.parameters()))
        if trainer.world_size > 1 and (
            sharded or not (wrapped and pl_module.automatic_optimization)
        ):
            raise ValueError("ElasticAveraging needs DDP and automatic optimization.")
        if self.count == 0:
            self.add(1)

    def on_train_batch_start(self, trainer: Trainer, *_: Any) -> None:
        super().on_train_batch_start()
        if isinstance(model := trainer.strategy.model, DistributedDataParallel):
            # This is what `no_sync` sets.
            model.require_backward_grad_sync = False

    @torch.no_grad()
    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        super().on_train_batch_end(trainer, pl_module, outputs, batch, batch_idx)
        # Batches, because a scaler may skip a step on one worker alone.
        self._batches += 1
        if self._batches % self.period:
            return
        self.find_moving_weights()
        live = [self.store.live(name) for name in self.store.parameters]
        centre = [self.store.average(name) for name in self.store.parameters]
        gaps = [weights - middle for weights, middle in zip(live, centre, strict=True)]
        mean = trainer.strategy.reduce(torch.cat([gap.flatten() for gap in gaps]))
        for weights, middle, gap, part in zip(
            live, centre, gaps, mean.split([g.numel() for g in gaps]), strict=True
        ):
            weights.sub_(gap, alpha=self.strength / trainer.world_size)
            middle.add_(part.view(gap.shape), alpha=self.strength)
        self.count += 1
        self.stale = True

    def current_state(self) -> dict[str, Any]:
        return {"batches": self._batches} | super().current_state()

    def take_over(self, state: dict[str, Any]) -> None:
        super().take_over(state)
        self._batches = state["batches"]
