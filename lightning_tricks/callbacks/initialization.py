"""Choosing a network's initialisation from outside it."""

from typing import Any

import torch
from lightning.pytorch import LightningModule, Trainer
from torch import nn

from lightning_tricks.analysis.initialization import Method, draw, rescale, zero_heads
from lightning_tricks.callbacks.base import Callback, refuse_flat_weights
from lightning_tricks.callbacks.inputs import first_pass
from lightning_tricks.core.names import select_modules
from lightning_tricks.core.preserve import preserved_rng


class Initialization(Callback):
    """Initialise the weights before the first step. A resumed run is left alone.

    Args:
        method: `xavier`, `kaiming`, `lecun`, `orthogonal`, `zero_residual`, `fixup`, `lsuv` or
            `identity`.
        network: Name of the submodule to cover; by default all. `lsuv` and `fixup` run it on the
            first batch.
    """

    def __init__(self, method: Method = "kaiming", network: str | None = None) -> None:
        self.method = method
        self.network = network
        self._pending = False

    def _part(self, pl_module: LightningModule) -> nn.Module:
        return select_modules(pl_module, self.network)[0] if self.network else pl_module

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        refuse_flat_weights(trainer, "Initialization")
        is_new = trainer.global_step == 0
        self._pending = is_new and self.method in ("lsuv", "fixup")
        if is_new:
            # The batches stay those of a run without this callback, and all ranks draw alike.
            with preserved_rng(pl_module.device):
                torch.manual_seed(trainer.strategy.broadcast(torch.initial_seed() + 1))
                draw(self._part(pl_module), self.method)

    def on_train_batch_start(
        self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int
    ) -> None:
        if not self._pending:
            return
        self._pending = False
        network, inputs = first_pass(trainer, pl_module, batch, self.network)
        if self.method == "fixup":
            zero_heads(network, inputs)
        else:
            with preserved_rng(pl_module.device):
                rescale(network, inputs, trainer.strategy.reduce)
