"""Signal propagation plots during a run."""

from collections.abc import Sequence
from typing import Any

import torch
from lightning.pytorch import LightningModule, Trainer
from torch import Tensor

from lightning_tricks.analysis.signals import find_blocks, signal_propagation
from lightning_tricks.callbacks.base import Callback
from lightning_tricks.callbacks.inputs import main_tensor, runnable_network
from lightning_tricks.core.names import Patterns
from lightning_tricks.layers import NFBlock
from lightning_tricks.reporting import publish_figure
from lightning_tricks.reporting.panels import publish_chart
from lightning_tricks.reporting.signal_plots import PAPERS_STATISTICS, Statistic, plot_signals

MAX_SAMPLES = 64


class SignalPropagationPlot(Callback):
    """Plot channel means and variances against depth, before the first step and on request later.

    The figures are `signal_propagation` and `signal_propagation_epoch_<n>`. Training is not
    affected: weights, buffers, modes and random generators stay as they were.

    Args:
        every_n_epochs: Also plot after every so many epochs.
        blocks: Patterns for the blocks' names within the network. The blocks of this library,
            timm and torchvision are found without them.
        branches: Patterns for the modules that end the residual branches.
        network: Name of the submodule to run. By default it is the LightningModule or, if that
            has no `forward`, its only child with parameters.
        noise: Feed unit Gaussian noise shaped like the batch, as the paper does, or else the
            first training batch itself.
        statistics: The fields of `SignalPropagation` to draw.
    """

    def __init__(
        self,
        every_n_epochs: int | None = None,
        blocks: Patterns | None = None,
        branches: Patterns | None = None,
        network: str | None = None,
        noise: bool = True,
        statistics: Sequence[Statistic] = PAPERS_STATISTICS,
    ) -> None:
        if every_n_epochs is not None and every_n_epochs < 1:
            raise ValueError(f"every_n_epochs must be positive, not {every_n_epochs}")
        self.every_n_epochs, self.network, self.noise = every_n_epochs, network, noise
        self.blocks, self.branches, self.statistics = blocks, branches, statistics
        self._inputs: Tensor | None = None
        usual = tuple(statistics) == PAPERS_STATISTICS
        self._name = "_".join(["signal_propagation", *(() if usual else statistics)])

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        find_blocks(runnable_network(pl_module, self.network), self.blocks)
        self._inputs = None

    def on_train_batch_start(
        self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int
    ) -> None:
        if self._inputs is None:
            self._inputs = self._inputs_like(batch)
            if trainer.global_step == 0:
                self._plot(trainer, pl_module, self._inputs, self._name)

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        epochs = trainer.current_epoch + 1
        if self.every_n_epochs and epochs % self.every_n_epochs == 0 and self._inputs is not None:
            self._plot(trainer, pl_module, self._inputs, f"{self._name}_epoch_{epochs}")

    def _inputs_like(self, batch: Any) -> Tensor:
        inputs = main_tensor(batch)[:MAX_SAMPLES].clone()
        if self.noise and inputs.is_floating_point():
            inputs.copy_(torch.randn(inputs.shape, generator=torch.Generator().manual_seed(0)))
        return inputs

    def _plot(
        self, trainer: Trainer, pl_module: LightningModule, inputs: Tensor, name: str
    ) -> None:
        # Every rank runs the pass, because synchronised BatchNorm and sharding wait for all.
        network = runnable_network(pl_module, self.network)
        signals = {"measured": signal_propagation(network, inputs, self.blocks, self.branches)}
        gains = [block.skip_gain for block in network.modules() if isinstance(block, NFBlock)]
        if gains and not any(gains):
            opened = signal_propagation(network, inputs, self.blocks, self.branches, skip_gain=1)
            signals = {"SkipInit at 0": signals["measured"], "SkipInit at 1": opened}
        if trainer.is_global_zero:
            publish_figure(trainer, name, plot_signals(signals, self.statistics))
        for statistic in self.statistics:
            values = {label: getattr(signal, statistic) for label, signal in signals.items()}
            curves: Any = {label: (range(1, len(y) + 1), y) for label, y in values.items()}
            publish_chart(trainer, f"signal_{statistic}", curves, "block")
