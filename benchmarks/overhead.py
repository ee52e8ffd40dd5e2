"""A whole `fit` command beside a bare loop over its steps: `python -m benchmarks overhead`."""

import contextlib
import io
import tempfile
from itertools import chain, islice, repeat

import torch.nn.functional as F

from benchmarks.timing import DEVICE, interleave, report
from lightning_tricks import cli
from lightning_tricks.cli.process import prepare_process
from lightning_tricks.cli.runner import ConfigRunner
from lightning_tricks.core.hardware import autocast, fastest_dtype
from lightning_tricks.optim import WarmupDecay

# The digits are scaled up for the second, so it does the work that it would on photos.
CASES = ("nf_resnet/digits", 660), ("nf_resnet/small", 240)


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

    built = [runner.build(resolved) for _ in range(3)]

    def bare() -> None:
        model, data, _ = built.pop()
        optimizer = model.to(DEVICE).scheduled(model.build_optimizer(), None, None)
        schedule = WarmupDecay(optimizer, total_steps=steps)
        for images, labels in islice(chain.from_iterable(repeat(data.train_dataloader())), steps):
            with autocast(DEVICE, fastest_dtype(DEVICE)):
                loss = F.cross_entropy(
                    model(images.to(DEVICE)), labels.to(DEVICE), label_smoothing=0.1
                )
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            schedule.step()

    report(
        f"{config}, {steps} steps", interleave({"bare loop": bare, "fit": command}, 2, warm_up=1)
    )


def main() -> None:
    prepare_process()
    with tempfile.TemporaryDirectory() as root:
        for config, steps in CASES:
            compare(config, steps, root)
