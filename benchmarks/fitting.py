"""A real Trainer that takes turns with a rival's bare loop."""

import logging
import warnings
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from lightning.pytorch import LightningModule, Trainer

from benchmarks.timing import DEVICE, Turns, tune_process
from lightning_tricks.core.hardware import fastest_precision


@dataclass
class Repeated:
    batch: Any
    turns: Turns

    def __len__(self) -> int:
        # Lightning would fetch a batch ahead from a loader without a length.
        return 10**6

    def __iter__(self) -> Iterator[Any]:
        for _ in self.turns:
            yield self.batch
        raise SystemExit


def fit_in_turns(model: LightningModule, batch: Any, turns: Turns) -> None:
    """Train on one batch in each turn, with the precision and allocator of our command."""
    logging.disable(logging.INFO)
    warnings.simplefilter("ignore")
    tune_process()
    trainer = Trainer(
        accelerator=DEVICE.type,
        precision=fastest_precision(DEVICE.type),
        devices=1,
        max_epochs=1,
        limit_val_batches=0,
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    trainer.fit(model, Repeated(batch, turns))
