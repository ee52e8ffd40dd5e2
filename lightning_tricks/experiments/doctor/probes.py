"""Short fits on a few batches, whose losses say whether a model can learn."""

import math
import time
from collections.abc import Callable, Sequence
from itertools import cycle, islice
from typing import Any

from lightning.pytorch import LightningModule, Trainer
from torch import Tensor, nn

from lightning_tricks.analysis.blocks import find_blocks
from lightning_tricks.analysis.initialization import weighted_layers
from lightning_tricks.analysis.running import Inputs, find_heads
from lightning_tricks.analysis.signals import SignalPropagation, padding_mask, signal_propagation
from lightning_tricks.callbacks import (
    FineTuning,
    GradientClipping,
    Initialization,
    WeightStandardization,
)
from lightning_tricks.callbacks.inputs import first_pass
from lightning_tricks.callbacks.monitors.signal_plot import MAX_SAMPLES
from lightning_tricks.callbacks.rates import RateCallback
from lightning_tricks.experiments.outcomes import Built

# The callbacks of a config without which it would be another model.
KEPT = FineTuning, GradientClipping, Initialization, WeightStandardization


class Probe(RateCallback):
    """Sets each step's rate and records its loss, until the loss explodes or time is up.

    Args:
        schedule: Takes the share of the probe that is over, and the config's rate.
        steps: Length of the probe.
        seconds: A slow model takes fewer and larger steps through the schedule.
        explosion: Stop at a loss of so many times the first.
    """

    def __init__(
        self,
        schedule: Callable[[float, float], float],
        steps: int,
        seconds: float,
        explosion: float,
    ) -> None:
        self.schedule = schedule
        self.steps = steps
        self.seconds = seconds
        self.explosion = explosion
        self.rates: list[float] = []
        self.losses: list[float] = []
        self.configured = math.nan
        self.signal: SignalPropagation | None = None
        self.measures_signal = False

    def _share(self) -> float:
        if len(self.losses) < 2:
            self._started = time.monotonic()
        return max(len(self.losses) / self.steps, (time.monotonic() - self._started) / self.seconds)

    def rate(self, trainer: Trainer, batch_idx: int, initial: float) -> float:
        self.configured = initial
        self.rates.append(self.schedule(min(1.0, self._share()), initial))
        return self.rates[-1]

    def on_train_batch_start(
        self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int
    ) -> None:
        super().on_train_batch_start(trainer, pl_module, batch, batch_idx)
        self._loss: float | None = None
        if self.measures_signal and not self.losses:
            self.signal = _signal(trainer, pl_module, batch)

    def on_before_backward(
        self, trainer: Trainer, pl_module: LightningModule, loss: Tensor
    ) -> None:
        if self._loss is None:
            self._loss = float(loss.detach())

    def on_train_batch_end(self, trainer: Trainer, pl_module: LightningModule, *_: Any) -> None:
        self.losses.append(loss := math.nan if self._loss is None else self._loss)
        if not loss <= self.explosion * (abs(self.losses[0]) + 1e-3) or self._share() >= 1:
            trainer.should_stop = True

    def run(self, built: Built, batches: Sequence[Any]) -> "Probe":
        """Train a fresh model on some batches, round and round."""
        model = built.model
        options = built.trainer_options
        model.configure_callbacks = list  # type: ignore[method-assign]
        kept = [callback for callback in options["callbacks"] if isinstance(callback, KEPT)]
        shared = "accelerator", "precision", "gradient_clip_val", "gradient_clip_algorithm"
        trainer = Trainer(
            **{key: options[key] for key in shared},
            devices=1,
            callbacks=[*kept, self],
            max_epochs=1,
            limit_val_batches=0,
            logger=False,
            enable_checkpointing=False,
            enable_progress_bar=False,
            enable_model_summary=False,
        )
        data = built.data or model
        data.train_dataloader = lambda: _Repeated(batches, self.steps)  # type: ignore[method-assign]
        try:
            trainer.fit(model, datamodule=built.data)
        except FloatingPointError:
            self.losses.append(math.nan)
        finally:
            del data.train_dataloader
        return self


class _Repeated:
    def __init__(self, batches: Sequence[Any], steps: int) -> None:
        self.batches = batches
        self.steps = steps

    def __len__(self) -> int:
        return self.steps

    def __iter__(self) -> Any:
        return islice(cycle(self.batches), self.steps)


def _signal(trainer: Trainer, pl_module: LightningModule, batch: Any) -> SignalPropagation | None:
    network, inputs = first_pass(trainer, pl_module, batch, max_samples=MAX_SAMPLES)
    # Several networks in a row, as in a GAN, have no one signal.
    if callable(inputs) and len(trainer.optimizers) > 1:
        return None
    try:
        blocks = _blocks_or_body(network, inputs)
        return signal_propagation(network, inputs, blocks, mask=padding_mask(batch))
    except (RuntimeError, ValueError):
        return None


def _blocks_or_body(network: nn.Module, inputs: Inputs) -> list[str]:
    try:
        return find_blocks(network)
    except ValueError:
        body = set(weighted_layers(network)) - set(find_heads(network, inputs))
        return [name for name, layer in network.named_modules() if layer in body]
