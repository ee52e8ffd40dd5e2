"""Regularisation that acts on the weights of any module, outside its loss."""

from collections.abc import Iterator
from typing import Any

import torch
from lightning.pytorch import LightningModule, Trainer
from torch import Tensor, nn
from torch.optim import Optimizer

from lightning_tricks.analysis.spectra import layer_weights
from lightning_tricks.callbacks.base import Callback, pending_scaler, refuse_flat_weights
from lightning_tricks.callbacks.before_step import BeforeStep, parameters_of
from lightning_tricks.callbacks.steps import StepWatcher
from lightning_tricks.core import shards
from lightning_tricks.core.head import has_outputs_second
from lightning_tricks.core.names import Patterns, select_modules
from lightning_tricks.layers import standardize_weight


class WeightCallback(Callback):
    """Covers the raw matrices and filters of some parts, each with a row for an output unit."""

    #: Kinds of layer that are left alone.
    spared: tuple[type[nn.Module], ...] = ()

    def __init__(self, part: Patterns | None, exclude: Patterns) -> None:
        self.part = part
        self.exclude = exclude

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        if stage == "fit":
            refuse_flat_weights(trainer, type(self).__name__)

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        parts = [pl_module] if self.part is None else select_modules(pl_module, self.part)
        spared = [module for module in pl_module.modules() if isinstance(module, self.spared)]
        left_out = layer_weights(pl_module, [*spared, *select_modules(pl_module, self.exclude)])
        turned = filter(has_outputs_second, pl_module.modules())
        second = set(layer_weights(pl_module, turned).values())
        skipped = set(left_out.values())
        weights = layer_weights(pl_module, parts).values()
        self._unit_axes = {w: int(w in second) for w in weights if w not in skipped}
        if not self._unit_axes:
            raise ValueError(f"{type(self).__name__} found no matrix or filter to cover.")

    def of_rows(self, rows: Tensor) -> Tensor:
        """Return the gradient to add, or the weight to set."""
        raise NotImplementedError

    def _computed(self, weight: Tensor) -> Tensor:
        axis = self._unit_axes[weight]
        values = shards.whole(weight).to(torch.promote_types(weight.dtype, torch.float32))
        with torch.autocast(values.device.type, enabled=False):
            result = self.of_rows(values.transpose(0, axis)).transpose(0, axis)
        return shards.to_local(result, weight)

    def _of(self, optimizer: Optimizer) -> Iterator[Tensor]:
        return (w for w in parameters_of(optimizer) if w in self._unit_axes and w.grad is not None)


class GradientPenalty(WeightCallback, BeforeStep):
    """Adds `of_rows` to each gradient once before an optimizer step."""

    def change_gradients(
        self, trainer: Trainer, pl_module: LightningModule, optimizer: Optimizer
    ) -> None:
        scaler = pending_scaler(trainer, optimizer)
        factor = scaler.get_scale() if scaler else 1.0
        for weight in self._of(optimizer):
            shards.local(weight.grad).add_(self._computed(weight), alpha=factor)


class Projection(WeightCallback, StepWatcher):
    """Replaces each trainable weight by `of_rows` after every step. List it before an averager."""

    @torch.no_grad()
    def project(self) -> None:
        for weight in filter(lambda weight: weight.requires_grad, self._unit_axes):
            shards.local(weight).copy_(self._computed(weight))

    def on_train_batch_end(self, *_: Any) -> None:
        if self.stepped:
            self.project()


class WeightPenalty(GradientPenalty):
    """Add the gradient of l1 · ‖W‖₁ + ½ l2 · ‖W‖². With both it is the elastic net.

    Unlike AdamW's decay, this passes through the optimizer. Gains and biases are left alone.

    Args:
        l1: Strength of the lasso.
        l2: Strength of the ridge.
        part: Patterns for the submodules to cover; by default all.
        exclude: Patterns for submodules to leave out.
    """

    def __init__(
        self, l1: float = 0.0, l2: float = 0.0, part: Patterns | None = None, exclude: Patterns = ()
    ) -> None:
        super().__init__(part, exclude)
        if not (min(l1, l2) >= 0 and l1 + l2 > 0):
            raise ValueError(f"One of l1 and l2 must be positive and none negative: {l1}, {l2}")
        self.l1 = l1
        self.l2 = l2

    def of_rows(self, rows: Tensor) -> Tensor:
        return (self.l2 * rows).add_(rows.sign(), alpha=self.l1) if self.l1 else self.l2 * rows


class MaxNorm(Projection):
    """Shrink each unit's weights whose norm exceeds `limit` (Srivastava et al., 2014).

    It takes `part` and `exclude` as `WeightPenalty` does.
    """

    def __init__(
        self, limit: float = 3.0, part: Patterns | None = None, exclude: Patterns = ()
    ) -> None:
        super().__init__(part, exclude)
        if not limit > 0:
            raise ValueError(f"limit must be positive, not {limit}")
        self.limit = limit

    def of_rows(self, rows: Tensor) -> Tensor:
        return rows.renorm(2, 0, self.limit)


class WeightStandardization(Projection):
    """Standardise plain filters after each step: W += rate · (W' − W) (arXiv 2101.08692).

    At a rate of 1 this is the paper's decoupled form, and below it the soft one. The filters
    start out standardised. It takes `part` and `exclude` as `WeightPenalty` does.
    """

    spared = (nn.Embedding,)

    def __init__(
        self, rate: float = 1.0, part: Patterns | None = None, exclude: Patterns = ()
    ) -> None:
        super().__init__(part, exclude)
        if not 0 < rate <= 1:
            raise ValueError(f"rate must be in (0, 1], not {rate}")
        self.rate = self._rate = rate

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        super().on_fit_start(trainer, pl_module)
        # The paper leaves the classifier alone.
        filters = {weight: axis for weight, axis in self._unit_axes.items() if weight.ndim > 2}
        self._unit_axes = filters or self._unit_axes

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        super().on_train_start(trainer, pl_module)
        if trainer.global_step == 0:
            self._rate = 1.0
            self.project()
        self._rate = self.rate

    def of_rows(self, rows: Tensor) -> Tensor:
        return rows.lerp(standardize_weight(rows, rows.new_ones(len(rows))), self._rate)
