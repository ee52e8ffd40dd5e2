"""Training a new head first, and the layers below it later or more slowly."""

from typing import Any

import torch
from lightning.pytorch import LightningModule, Trainer
from torch import Tensor, nn
from torch.optim import Optimizer

from lightning_tricks.analysis.initialization import weighted_layers
from lightning_tricks.callbacks.base import Callback, refuse_flat_weights
from lightning_tricks.callbacks.progress import Start, check_start, epochs_done, is_past
from lightning_tricks.core import shards
from lightning_tricks.core.names import Patterns, select_modules
from lightning_tricks.optim.statistics import tracks_statistics


class FineTuning(Callback):
    """Keep all but the head frozen until `start`, then let it move `lr_factor` times as far.

    Scaling the step equals scaling the rate, and leaves the optimizer's groups and schedule as
    they are. Frozen BatchNorm layers keep their statistics. List it before an averager.

    Args:
        start: Epoch index, or fraction of the run, at which the lower layers thaw; None for never.
        lr_factor: Their learning rate as a multiple of the optimizer's.
        head: Patterns for the head's modules; by default each optimizer's last weighted layer.
    """

    def __init__(
        self, start: Start | None = 0.2, lr_factor: float = 1.0, head: Patterns | None = None
    ) -> None:
        if not 0 < lr_factor <= 1:
            raise ValueError(f"lr_factor must be in (0, 1], not {lr_factor}")
        self.start = None if start is None else check_start(start)
        self.lr_factor, self.head = lr_factor, head
        self._frozen = False
        self._lower: list[nn.Parameter] = []
        self._norms: list[nn.Module] = []
        self._before: dict[Tensor, Tensor] = {}

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        refuse_flat_weights(trainer, "FineTuning")
        heads = select_modules(pl_module, self.head) if self.head else _last_layers(trainer)
        upper = nn.ModuleList(heads)
        of_head, inside = set(upper.parameters()), set(upper.modules())
        self._lower = [p for p in pl_module.parameters() if p.requires_grad and p not in of_head]
        modules = (module for module in pl_module.modules() if module not in inside)
        self._norms = [layer for layer in modules if tracks_statistics(layer) and layer.training]

    def _freeze(self, trainer: Trainer, frozen: bool) -> None:
        for layer in self._norms if frozen or self._frozen else []:
            layer.train(not frozen)
        # That spares the backward pass, but DDP waits for every gradient that it was told of.
        if frozen != self._frozen and trainer.world_size == 1:
            for parameter in self._lower:
                parameter.requires_grad_(not frozen)
        self._frozen = frozen

    def on_train_batch_start(
        self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int
    ) -> None:
        done = epochs_done(trainer, batch_idx + 1)
        self._freeze(trainer, self.start is None or not is_past(self.start, trainer, done))

    def on_before_optimizer_step(
        self, trainer: Trainer, pl_module: LightningModule, optimizer: Optimizer
    ) -> None:
        for parameter in self._lower:
            if self._frozen:
                parameter.grad = None
            elif (
                self.lr_factor < 1 and parameter.grad is not None and parameter not in self._before
            ):
                self._before[parameter] = shards.local(parameter).clone()

    @torch.no_grad()
    def on_train_batch_end(self, *_: Any) -> None:
        while self._before:
            parameter, before = self._before.popitem()
            shards.local(parameter).lerp_(before, 1 - self.lr_factor)

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._freeze(trainer, False)

    def on_exception(
        self, trainer: Trainer, pl_module: LightningModule, error: BaseException
    ) -> None:
        self._freeze(trainer, False)


def _last_layers(trainer: Trainer) -> list[nn.Module]:
    """Return the last weighted layer of each optimizer, which would else have nothing to train."""
    layers, last = weighted_layers(trainer.lightning_module), []
    for optimizer in trainer.optimizers:
        own = {parameter for group in optimizer.param_groups for parameter in group["params"]}
        last += [layer for layer in layers if own.intersection(layer.parameters())][-1:]
    return last
