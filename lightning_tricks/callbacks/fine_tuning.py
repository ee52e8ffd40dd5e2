"""Training a new head first, and the layers below it later or more slowly."""

from typing import Any

import torch
from lightning.pytorch import LightningModule, Trainer
from torch import Tensor, nn
from torch.optim import Optimizer

from lightning_tricks.callbacks.base import refuse_flat_weights
from lightning_tricks.callbacks.before_step import HeadAware, parameters_of
from lightning_tricks.callbacks.progress import Start, check_start, epochs_done, is_past
from lightning_tricks.core import shards
from lightning_tricks.core.names import Patterns, select_modules
from lightning_tricks.optim.statistics import tracks_statistics


class FineTuning(HeadAware):
    """Keep all but the head frozen until `start`, then let it move `lr_factor` times as far.

    Scaling the step equals scaling the rate, and leaves the optimizer's groups and schedule as
    they are. Frozen BatchNorm layers keep their statistics. List it before an averager.

    Args:
        start: Epoch index, or fraction of the run, at which the lower layers thaw; None for never.
        lr_factor: Their learning rate as a multiple of the optimizer's. 0.1 is usual for a
            pretrained body.
        head: Patterns for the head's modules; by default each optimizer's layers that run last.
            Name it if it has several layers in a row, or if batches take turns among heads.
    """

    def __init__(
        self, start: Start | None = 0.2, lr_factor: float = 1.0, head: Patterns | None = None
    ) -> None:
        if not 0 < lr_factor <= 1:
            raise ValueError(f"lr_factor must be in (0, 1], not {lr_factor}")
        self.start = None if start is None else check_start(start)
        self.lr_factor = lr_factor
        self.head = head
        self._frozen = False
        self._lower: list[nn.Parameter] = []
        self._norms: list[nn.Module] = []
        self._before: dict[Tensor, Tensor] = {}

    def step_factor(self) -> float:
        """Return the share of the coming step that the lower layers take."""
        return self.lr_factor

    def needs_head(self) -> bool:
        return not self.head

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        super().on_fit_start(trainer, pl_module)
        refuse_flat_weights(trainer, "FineTuning")
        named = nn.ModuleList(select_modules(pl_module, self.head or ()))
        inside = set(named.modules())
        modules = (module for module in pl_module.modules() if module not in inside)
        self._norms = [layer for layer in modules if tracks_statistics(layer) and layer.training]
        self._trainable = [p for p in pl_module.parameters() if p.requires_grad]
        self._lower = []
        if self.head:
            of_head = set(named.parameters())
            self._lower = [p for p in self._trainable if p not in of_head]

    def found_head(
        self, pl_module: LightningModule, optimizer: Optimizer, layers: list[nn.Module]
    ) -> None:
        if not layers:
            raise ValueError("FineTuning saw no weighted layer run. Name the head, with head=.")
        lower = set(parameters_of(optimizer)) - set(nn.ModuleList(layers).parameters())
        lower.update(self._lower)
        self._lower = [parameter for parameter in self._trainable if parameter in lower]

    def _freeze(self, trainer: Trainer, frozen: bool) -> None:
        if frozen or self._frozen:
            for layer in self._norms:
                layer.train(not frozen)
            # That spares the backward pass, but DDP waits for every gradient that it was told of.
            if trainer.world_size == 1:
                for parameter in self._lower:
                    parameter.requires_grad_(not frozen)
        self._frozen = frozen

    def on_train_batch_start(
        self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int
    ) -> None:
        super().on_train_batch_start(trainer, pl_module, batch, batch_idx)
        done = epochs_done(trainer, batch_idx + 1)
        self._freeze(trainer, self.start is None or not is_past(self.start, trainer, done))

    def on_after_backward(self, trainer: Trainer, pl_module: LightningModule) -> None:
        super().on_after_backward(trainer, pl_module)
        # Already here, so that clipping sees no frozen gradients, and before SAM moves the weights.
        if self._frozen or not pl_module.automatic_optimization:
            self._hold_back()

    def change_gradients(
        self, trainer: Trainer, pl_module: LightningModule, optimizer: Optimizer
    ) -> None:
        self._hold_back()

    def _hold_back(self) -> None:
        is_slowed = self.step_factor() < 1
        for parameter in self._lower:
            if self._frozen:
                parameter.grad = None
            elif is_slowed and parameter.grad is not None and parameter not in self._before:
                self._before[parameter] = shards.local(parameter).clone()

    @torch.no_grad()
    def on_train_batch_end(self, *args: Any) -> None:
        super().on_train_batch_end(*args)
        while self._before:
            parameter, before = self._before.popitem()
            shards.local(parameter).lerp_(before, 1 - self.step_factor())

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._freeze(trainer, False)

    def on_exception(
        self, trainer: Trainer, pl_module: LightningModule, exception: BaseException
    ) -> None:
        super().on_exception(trainer, pl_module, exception)
        self._freeze(trainer, False)
