"""Short fits on a few batches, whose losses say whether a model can learn."""

import copy
import math
import time
from collections.abc import Callable, Iterator, Sequence
from itertools import cycle, islice
from pathlib import Path
from typing import Any

from lightning.pytorch import Callback, LightningModule, Trainer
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
from lightning_tricks.experiments.doctor.samples import Fields, fields_of
from lightning_tricks.experiments.outcomes import Built

STEPS = 150
# A slow model takes fewer and larger steps through a probe's schedule.
SECONDS = 15.0
# The callbacks of a config without which it would be another model.
KEPT = FineTuning, GradientClipping, Initialization, WeightStandardization
KEPT_OPTIONS = "accelerator", "precision", "gradient_clip_val", "gradient_clip_algorithm"


def short_trainer(built: Built, folder: Path, callbacks: Sequence[Callback] = ()) -> Trainer:
    """Return a Trainer that computes as the config's does, for one epoch and without records."""
    return Trainer(
        **{key: built.trainer_options[key] for key in KEPT_OPTIONS},
        devices=1,
        callbacks=list(callbacks),
        default_root_dir=str(folder),
        max_epochs=1,
        limit_val_batches=0,
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    )


class Probe(RateCallback):
    """Sets each step's rate and records its loss, until the loss explodes or time is up.

    Args:
        schedule: Takes the share of the probe that is over, and the config's rate.
        explosion: Stop once the loss has risen by so many times its first size.
        inspects: Also keep the first batch, and measure the signal on it.

    Attributes:
        rates: The rate of each step that had a loss.
        losses: The first loss of each such step.
        configured: The config's rate.
        optimizer_count: How many optimizers the module has.
        trained_share: The share of the parameters that had a gradient in the last step.
        first_batch: As the module got it, after the hooks that follow the move to the device.
        signal: The signal at the start, or why there is none.
    """

    def __init__(
        self, schedule: Callable[[float, float], float], explosion: float, inspects: bool = False
    ) -> None:
        self.schedule = schedule
        self.explosion = explosion
        self.inspects = inspects
        self.rates: list[float] = []
        self.losses: list[float] = []
        self.configured = math.nan
        self.optimizer_count = 0
        self.trained_share = 1.0
        self.first_batch: Fields = {}
        self.signal: SignalPropagation | str = "no step was taken"
        self._rate = math.nan
        self._loss: float | None = None

    def _share(self) -> float:
        # The first steps pay for warming up.
        if len(self.losses) < 2:
            self._started = time.monotonic()
        return max(len(self.losses) / STEPS, (time.monotonic() - self._started) / SECONDS)

    def rate(self, trainer: Trainer, batch_idx: int, initial: float) -> float:
        self.configured = initial
        self._rate = self.schedule(min(1.0, self._share()), initial)
        return self._rate

    def on_train_batch_start(
        self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int
    ) -> None:
        super().on_train_batch_start(trainer, pl_module, batch, batch_idx)
        self._loss = None
        self.optimizer_count = len(trainer.optimizers)
        if self.inspects and batch_idx == 0:
            self.first_batch = copy.deepcopy(fields_of(batch))
            self.signal = _signal(trainer, pl_module, batch)

    def on_before_backward(
        self, trainer: Trainer, pl_module: LightningModule, loss: Tensor
    ) -> None:
        if self._loss is None:
            self._loss = float(loss.detach())

    def on_after_backward(self, trainer: Trainer, pl_module: LightningModule) -> None:
        super().on_after_backward(trainer, pl_module)
        parameters = list(pl_module.parameters())
        trained = sum(p.numel() for p in parameters if p.grad is not None)
        self.trained_share = trained / sum(p.numel() for p in parameters)

    def on_train_batch_end(self, trainer: Trainer, pl_module: LightningModule, *_: Any) -> None:
        if self._loss is None:
            return
        self._record(self._loss)
        if not self.rise(self._loss) <= self.explosion or self._share() >= 1:
            trainer.should_stop = True

    def _record(self, loss: float) -> None:
        self.losses.append(loss)
        self.rates.append(self._rate)

    def rise(self, loss: float) -> float:
        """Return by how many times its own size a loss lies above the first."""
        return (loss - self.losses[0]) / (abs(self.losses[0]) + 1e-3)

    def run(self, built: Built, batches: Sequence[Any], folder: Path) -> None:
        """Train a fresh model on some batches, round and round."""
        model = built.model
        model.configure_callbacks = list  # type: ignore[method-assign]
        callbacks = built.trainer_options["callbacks"]
        kept = [_thawed(callback) for callback in callbacks if isinstance(callback, KEPT)]
        trainer = short_trainer(built, folder, [*kept, self])
        data = built.data or model
        data.train_dataloader = lambda: _Repeated(batches)  # type: ignore[method-assign]
        try:
            trainer.fit(model, datamodule=built.data)
        except FloatingPointError:
            self._record(math.nan)
        finally:
            del data.train_dataloader


def _thawed(callback: Callback) -> Callback:
    """Probe the phase in which the body learns too, since that is when a rate can wreck it."""
    if isinstance(callback, FineTuning) and callback.start is not None:
        callback = copy.copy(callback)
        callback.start = 0
    return callback


class _Repeated:
    def __init__(self, batches: Sequence[Any]) -> None:
        self.batches = batches

    def __len__(self) -> int:
        return STEPS

    def __iter__(self) -> Iterator[Any]:
        # A step may change its batch in place.
        return map(copy.deepcopy, islice(cycle(self.batches), STEPS))


def _signal(trainer: Trainer, pl_module: LightningModule, batch: Any) -> SignalPropagation | str:
    network, inputs = first_pass(trainer, pl_module, batch, max_samples=MAX_SAMPLES)
    if callable(inputs) and len(trainer.optimizers) > 1:
        return "several networks with an optimizer each have no one signal"
    try:
        blocks = _blocks_or_body(network, inputs)
        if not blocks:
            return "the network has no blocks, and no layers before its head"
        return signal_propagation(network, inputs, blocks, mask=padding_mask(batch))
    except (RuntimeError, ValueError) as error:
        return f"running the network for it raised {error!r}"


def _blocks_or_body(network: nn.Module, inputs: Inputs) -> list[str]:
    try:
        return find_blocks(network)
    except ValueError:
        body = set(weighted_layers(network)) - set(find_heads(network, inputs))
        return [name for name, layer in network.named_modules() if layer in body]
