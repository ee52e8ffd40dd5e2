"""Signal propagation plots during a run."""

import copy
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from lightning.pytorch import LightningModule, Trainer
from torch import Tensor

from lightning_tricks.analysis.blocks import find_blocks
from lightning_tricks.analysis.signals import padding_mask, signal_propagation
from lightning_tricks.callbacks.base import Callback
from lightning_tricks.callbacks.inputs import chosen_network, first_pass, main_tensor, tensors_in
from lightning_tricks.core.names import Patterns
from lightning_tricks.layers import NFBlock
from lightning_tricks.reporting import publish_figure
from lightning_tricks.reporting.panels import publish_chart
from lightning_tricks.reporting.signal_plots import PAPERS_STATISTICS, Statistic, plot_signals

MAX_SAMPLES = 64


def _step_on_noise(step: Any) -> None:
    try:
        step()
    except (AssertionError, RuntimeError, ValueError) as error:
        raise ValueError(
            "SignalPropagationPlot gave Gaussian noise to training_step, which failed: "
            f"{error} Set noise=False to plot the first batch itself."
        ) from error


class SignalPropagationPlot(Callback):
    """Plot channel means and variances against depth, before the first step and on request later.

    The figures are `signal_propagation` and `signal_propagation_epoch_<n>`. Training is not
    affected: weights, buffers, modes and random generators stay as they were. Dict batches,
    token ids and modules without a `forward` go through the module's own `training_step`.

    Args:
        every_n_epochs: Also plot after every so many epochs.
        blocks: Patterns for the blocks' names within the network. The blocks of this library,
            timm, torchvision, transformers and `nn.Transformer` are found without them.
        branches: Patterns for the modules that end the residual branches.
        network: Name of the submodule to measure. By default it is the LightningModule or, if that
            has no `forward`, its only child with parameters.
        noise: Feed unit Gaussian noise shaped like the batch, as the paper does, or else the
            first training batch itself. Token ids are always fed as they are.
        statistics: The fields of `SignalPropagation` to draw.
        channel_axis: Where the blocks' outputs have their channels, if a warning asks for it.
    """

    def __init__(
        self,
        every_n_epochs: int | None = None,
        blocks: Patterns | None = None,
        branches: Patterns | None = None,
        network: str | None = None,
        noise: bool = True,
        statistics: Sequence[Statistic] = PAPERS_STATISTICS,
        channel_axis: int | None = None,
    ) -> None:
        if every_n_epochs is not None and every_n_epochs < 1:
            raise ValueError(f"every_n_epochs must be positive, not {every_n_epochs}")
        self.every_n_epochs = every_n_epochs
        self.blocks = blocks
        self.branches = branches
        self.network = network
        self.noise = noise
        self.statistics = statistics
        self.channel_axis = channel_axis
        self._batch: Any = None
        usual = tuple(statistics) == PAPERS_STATISTICS
        self._name = "_".join(["signal_propagation", *(() if usual else statistics)])

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        find_blocks(chosen_network(pl_module, self.network), self.blocks)
        self._batch = None

    def on_train_batch_start(
        self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int
    ) -> None:
        if self._batch is None:
            self._batch = self._batch_like(batch)
            if trainer.global_step == 0:
                self._plot(trainer, pl_module, self._name)
            if not self.every_n_epochs:
                self._batch = ()

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        epochs = trainer.current_epoch + 1
        if self.every_n_epochs and epochs % self.every_n_epochs == 0 and self._batch is not None:
            self._plot(trainer, pl_module, f"{self._name}_epoch_{epochs}")

    def _is_noise(self, batch: Any) -> bool:
        return self.noise and bool(tensors_in(batch)) and main_tensor(batch).is_floating_point()

    def _batch_like(self, batch: Any) -> Any:
        batch = copy.deepcopy(batch)
        if self._is_noise(batch):
            inputs = main_tensor(batch).detach()
            inputs.copy_(torch.randn(inputs.shape, generator=torch.Generator().manual_seed(0)))
        return batch

    def _plot(self, trainer: Trainer, pl_module: LightningModule, name: str) -> None:
        # Every rank runs the pass, because synchronised BatchNorm and sharding wait for all.
        network, inputs = first_pass(trainer, pl_module, self._batch, self.network, MAX_SAMPLES)
        if not isinstance(inputs, Tensor) and self._is_noise(self._batch):
            inputs = partial(_step_on_noise, inputs)
        measure = partial(
            signal_propagation,
            network,
            inputs,
            self.blocks,
            self.branches,
            channel_axis=self.channel_axis,
            mask=padding_mask(self._batch),
        )
        signals = {"measured": measure()}
        gains = [block.skip_gain for block in network.modules() if isinstance(block, NFBlock)]
        if gains and not any(gains):
            signals = {"SkipInit at 0": signals["measured"], "SkipInit at 1": measure(skip_gain=1)}
        if trainer.is_global_zero:
            publish_figure(trainer, name, plot_signals(signals, self.statistics))
        for statistic in self.statistics:
            values = {label: getattr(signal, statistic) for label, signal in signals.items()}
            curves: Any = {label: (range(1, len(y) + 1), y) for label, y in values.items()}
            publish_chart(trainer, f"signal_{statistic}", curves, "block")
