"""How close `AverageHistory` comes to true averages: `python -m benchmarks.history`."""

import logging
import statistics
import tempfile
import warnings
from typing import Any

import torch
from lightning.pytorch import Callback, LightningModule, Trainer
from sklearn.datasets import load_digits
from torch import Tensor, nn
from torch.nn.utils import parameters_to_vector
from torch.utils.data import DataLoader, TensorDataset

from lightning_tricks.callbacks import AverageHistory
from lightning_tricks.reporting.tables import markdown_table

DECAYS = (0.9, 0.95, 0.98, 0.99, 0.995, 0.999, 0.9999)
STARTS = (0.1, 0.3, 0.5, 0.6, 0.75, 0.8, 0.95)


class Digits(LightningModule):
    def __init__(self, cosine: bool) -> None:
        super().__init__()
        self.network = nn.Sequential(nn.Linear(64, 16), nn.ReLU(), nn.Linear(16, 10))
        self.cosine = cosine

    def training_step(self, batch: list[Tensor]) -> Tensor:
        return nn.functional.cross_entropy(self.network(batch[0]), batch[1])

    def configure_optimizers(self) -> Any:
        if not self.cosine:
            return torch.optim.Adam(self.parameters(), 0.01)
        optimizer = torch.optim.SGD(self.parameters(), 0.1, momentum=0.9)
        schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, self.trainer.max_steps)
        return [optimizer], [{"scheduler": schedule, "interval": "step"}]


class Trace(Callback):
    """Keeps the weights of every step, and stops the run without notice."""

    def __init__(self, steps: int) -> None:
        self.steps = steps
        self.weights: list[Tensor] = []

    def on_train_batch_end(self, trainer: Trainer, module: LightningModule, *_: Any) -> None:
        self.weights.append(parameters_to_vector(module.parameters()).detach().double())
        trainer.should_stop = len(self.weights) == self.steps


def errors(steps: int, known: bool, cosine: bool) -> list[list[float]]:
    """Return the errors of EMAs and of SWAs, relative to their distance from the raw weights."""
    torch.manual_seed(0)
    images, labels = map(torch.tensor, load_digits(return_X_y=True))
    loader = DataLoader(TensorDataset(images.float() / 16, labels), 32, shuffle=True)
    history = AverageHistory()
    trace = Trace(steps)

    def error(rebuilt: dict[str, Tensor], true: Tensor) -> float:
        miss = parameters_to_vector(rebuilt.values()) - true
        return float(miss.norm() / (trace.weights[-1] - true).norm())

    def true_ema(decay: float) -> Tensor:
        average = trace.weights[0]
        for weights in trace.weights:
            average = average.lerp(weights, 1 - decay)
        return average

    with tempfile.TemporaryDirectory() as folder:
        limits: dict[str, Any] = {"max_epochs": -1, "max_steps": steps if known else -1}
        trainer = Trainer(
            accelerator="cpu",
            callbacks=[trace, history],
            default_root_dir=folder,
            barebones=True,
            **limits,
        )
        trainer.fit(Digits(cosine), loader)
        path = torch.stack(trace.weights)
        return [
            [error(history.ema(decay), true_ema(decay)) for decay in DECAYS],
            [error(history.swa(start), path[int(start * steps) :].mean(0)) for start in STARTS],
        ]


def main() -> None:
    logging.disable()
    warnings.simplefilter("ignore")
    runs = {
        "Adam, length known": (True, False),
        "Adam, stopped without notice": (False, False),
        "SGD, cosine decay to 0": (True, True),
    }
    rows = [["run", "steps", "EMA, median", "EMA, worst", "SWA, median", "SWA, worst"]]
    for name, (known, cosine) in runs.items():
        for steps in 203, 2003, 10003:
            row = [name, f"{steps:,}"]
            for found in errors(steps, known, cosine):
                row += [f"{statistics.median(found):.1%}", f"{max(found):.1%}"]
            rows.append(row)
    print(markdown_table(rows))


if __name__ == "__main__":
    main()
