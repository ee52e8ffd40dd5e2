"""A whole `fit` command beside a bare loop over its steps: `python -m benchmarks overhead`."""

import contextlib
import io
import tempfile
from itertools import chain, islice, repeat
from typing import Any

import torch.nn.functional as F
from lightning.pytorch import LightningModule, Trainer
from torch import Tensor

from benchmarks.timing import DEVICE, interleave, report
from lightning_tricks import cli
from lightning_tricks.cli.process import prepare_process
from lightning_tricks.cli.runner import ConfigRunner
from lightning_tricks.core.hardware import autocast, fastest_dtype, preferred_precision
from lightning_tricks.optim import WarmupDecay

# The digits are scaled up for the second, so it does the work that it would on photos.
CASES = ("nf_resnet/digits", 660), ("nf_resnet/small", 240)


class Plain(LightningModule):
    """A classifier's steps, without its logging and its callbacks."""

    def __init__(self, task: Any, steps: int) -> None:
        super().__init__()
        self.task = task
        self.steps = steps

    def training_step(self, batch: Any) -> Tensor:
        images, labels = batch
        return F.cross_entropy(self.task(images), labels, label_smoothing=0.1)

    def configure_optimizers(self) -> Any:
        optimizer = self.task.scheduled(self.task.build_optimizer(), None, None)
        schedule = WarmupDecay(optimizer, total_steps=self.steps)
        return [optimizer], [{"scheduler": schedule, "interval": "step"}]


def compare(config: str, steps: int, root: str) -> None:
    args = [
        "--config",
        config,
        f"--trainer.max_steps={steps}",
        f"--trainer.default_root_dir={root}",
    ]
    runner = ConfigRunner(args)
    resolved = runner.resolve()

    def command() -> None:
        with contextlib.redirect_stdout(io.StringIO()):
            cli.main(["fit", *args, "--trainer.limit_val_batches=0", "--trainer.devices=1"])

    built = [runner.build(resolved) for _ in range(6)]

    def bare() -> None:
        model, data, _ = built.pop()
        plain = Plain(model, steps).to(DEVICE)
        (optimizer,), (config,) = plain.configure_optimizers()
        for batch in islice(chain.from_iterable(repeat(data.train_dataloader())), steps):
            with autocast(DEVICE, fastest_dtype(DEVICE)):
                loss = plain.training_step([part.to(DEVICE) for part in batch])
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            config["scheduler"].step()

    def in_trainer() -> None:
        model, data, _ = built.pop()
        precision = preferred_precision(model, "auto")
        trainer = Trainer(barebones=True, devices=1, max_steps=steps, precision=precision)
        trainer.fit(Plain(model, steps), data.train_dataloader())

    rivals = {"bare loop": bare, "barebones Trainer": in_trainer, "fit": command}
    report(f"{config}, {steps} steps", interleave(rivals, 2, warm_up=1))


def main() -> None:
    prepare_process()
    with tempfile.TemporaryDirectory() as root:
        for config, steps in CASES:
            compare(config, steps, root)
