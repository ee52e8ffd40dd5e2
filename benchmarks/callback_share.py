"""What each callback adds to a ResNet-50's training step, inside a Trainer."""

import logging
import statistics
import tempfile
import warnings
from collections import defaultdict
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
import torchvision
from lightning.pytorch import Callback, LightningModule, Trainer
from torch import Tensor, nn
from torch.utils.data import DataLoader

from benchmarks.timing import DEVICE, TUNED_LAYOUT, now, tune_process
from lightning_tricks.callbacks import EMA, SWA, AverageHistory, GradientClipping
from lightning_tricks.core.hardware import fastest_precision

BARE = "no callback"
CALLBACKS: dict[str, Callable[[], Callback]] = {
    "EMA": EMA,
    "SWA at every step": partial(SWA, 0, every=1),
    "AverageHistory": AverageHistory,
    "clipping by norm": partial(GradientClipping, 1.0),
    "adaptive clipping": partial(GradientClipping, 0.01, "adaptive"),
}
# The first steps allocate, and choose kernels.
WARM_UP = 2
# The timed steps are the first of a run this long, by which a callback paces its rarer work.
RUN_STEPS = 100_000


class Module(LightningModule):
    def __init__(self, network: nn.Module) -> None:
        super().__init__()
        self.network = network

    def training_step(self, batch: tuple[Tensor, Tensor]) -> Tensor:
        images, labels = batch
        return F.cross_entropy(self.network(images), labels)

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.SGD(self.parameters(), 1e-4, momentum=0.9, fused=True)


class _TimedError(Exception):
    """Ends a fit before the work that an average does only once, at the end."""


class Stopwatch(Callback):
    """Times some steps in one piece, so that the host may run ahead as it does in training."""

    def __init__(self, steps: int) -> None:
        self.steps = steps

    def on_train_batch_start(
        self, trainer: Trainer, module: LightningModule, batch: Any, batch_idx: int
    ) -> None:
        if batch_idx == WARM_UP:
            self.started = now()
        if batch_idx == WARM_UP + self.steps:
            self.seconds = (now() - self.started) / self.steps
            raise _TimedError


def step_seconds(
    network: nn.Module, batch: tuple[Tensor, Tensor], callbacks: list[Callback], steps: int
) -> float:
    stopwatch = Stopwatch(steps)
    with tempfile.TemporaryDirectory() as folder, suppress(_TimedError):
        trainer = Trainer(
            accelerator=DEVICE.type,
            precision=fastest_precision(DEVICE.type),
            devices=1,
            max_epochs=1,
            callbacks=[stopwatch, *callbacks],
            default_root_dir=folder,
            logger=False,
            enable_checkpointing=False,
            enable_progress_bar=False,
            enable_model_summary=False,
        )
        trainer.fit(Module(network), DataLoader([batch] * RUN_STEPS, batch_size=None))
    return stopwatch.seconds


def measure(batch_size: int, side: int, steps: int, rounds: int) -> dict[str, float]:
    """Return the median seconds of a step with each callback, over fits that take turns."""
    logging.disable()
    warnings.simplefilter("ignore")
    tune_process()
    network = torchvision.models.resnet50().to(memory_format=TUNED_LAYOUT)
    images = torch.randn(batch_size, 3, side, side).to(DEVICE, memory_format=TUNED_LAYOUT)
    batch = images, torch.randint(1000, (batch_size,), device=DEVICE)
    seconds = defaultdict(list)
    for _ in range(rounds):
        seconds[BARE].append(step_seconds(network, batch, [], steps))
        for name, make in CALLBACKS.items():
            seconds[name].append(step_seconds(network, batch, [make()], steps))
    return {name: statistics.median(times) for name, times in seconds.items()}
