"""Choosing a network's initialisation from outside it."""

from typing import Any

import torch
from lightning.pytorch import LightningModule, Trainer
from torch import nn

from lightning_tricks.analysis.initialization import Method, initialize, rescale
from lightning_tricks.callbacks.base import Callback, refuse_flat_weights
from lightning_tricks.callbacks.inputs import main_tensor, runnable_network
from lightning_tricks.core.names import select_modules
from lightning_tricks.core.preserve import preserved_rng


class Initialization(Callback):
    """Initialise the weights before the first step. A resumed run is left alone.

    Args:
        method: `xavier`, `kaiming`, `lecun`, `orthogonal`, `zero_residual`, `fixup` or `lsuv`.
        network: Name of the submodule to cover; by default all. `lsuv` runs it on a batch.
    """

    def __init__(self, method: Method = "kaiming", network: str | None = None) -> None:
        self.method, self.network = method, network
        self._pending = False

    def _part(self, pl_module: LightningModule) -> nn.Module:
        return select_modules(pl_module, self.network)[0] if self.network else pl_module

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        refuse_flat_weights(trainer, "Initialization")
        self._pending = trainer.global_step == 0 and self.method == "lsuv"
        if trainer.global_step == 0:
            # The batches stay those of a run without this callback, and all ranks draw alike.
            with preserved_rng(pl_module.device):
                torch.manual_seed(trainer.strategy.broadcast(torch.initial_seed() + 1))
                initialize(self._part(pl_module), self.method)

    def on_train_batch_start(
        self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int
    ) -> None:
        if self._pending:
            self._pending = False
            with preserved_rng(pl_module.device):
                network = runnable_network(pl_module, self.network)
                rescale(network, main_tensor(batch), trainer.strategy.reduce)
