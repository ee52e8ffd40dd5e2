"""The callbacks through which a Trainer writes a task's answers for image files."""

from collections.abc import Sequence
from typing import Any

import torch
from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.callbacks import BasePredictionWriter
from torch import Tensor

from lightning_tricks.answers.base import Answers
from lightning_tricks.answers.calibration import in_use
from lightning_tricks.core.hardware import AUTOCAST
from lightning_tricks.core.ranks import from_all_ranks
from lightning_tricks.deploy import freeze
from lightning_tricks.tasks.task import KNOWN_NETWORKS


def freeze_network(task: Any, images: Tensor, dtype: torch.dtype, calls: float) -> None:
    """Replace a task's network by its frozen form, unless it is a user's own or an ensemble."""
    network = task.network
    is_known = type(network).__module__.startswith(KNOWN_NETWORKS)
    # A frozen copy would stand for one member alone.
    is_ensemble = "forward" in vars(network)
    if is_known and not is_ensemble:
        prepared = task.prepared(images) if hasattr(task, "prepared") else images
        task.network = freeze(network, prepared, dtype=dtype, calls=calls)


class Freezing(Callback):
    """Replaces a task's network by its frozen form once the first batch shows the shapes."""

    def on_predict_batch_start(
        self, trainer: Trainer, pl_module: Any, batch: Any, batch_idx: int, *_: Any
    ) -> None:
        if batch_idx == 0:
            dtype = AUTOCAST.get(trainer.precision, batch[0].dtype)
            freeze_network(pl_module, batch[0], dtype, trainer.num_predict_batches[0] - 1)


class PredictionWriter(BasePredictionWriter):
    """Collects rows for each file on all ranks, and writes them in the files' order."""

    def __init__(self, answers: Answers) -> None:
        super().__init__("batch")
        self.answers = answers
        self.output = answers.output
        self.rows: dict[int, list[Any]] = {}

    def on_predict_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        # The checkpoint is loaded by now, and `Freezing` has not yet replaced the weights.
        self.answers.calibration = in_use(pl_module, getattr(self.answers, "min_score", None))

    def write_on_batch_end(
        self,
        trainer: Trainer,
        pl_module: LightningModule,
        prediction: Any,
        batch_indices: Sequence[int] | None,
        *_: Any,
    ) -> None:
        assert batch_indices is not None
        rows = self.answers.describe(batch_indices, prediction)
        self.rows.update(zip(batch_indices, rows, strict=True))

    def on_predict_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        joined = {
            index: rows
            for own in from_all_ranks(self.rows, trainer.world_size)
            for index, rows in own.items()
        }
        if trainer.is_global_zero:
            self.answers.finish([row for index in sorted(joined) for row in joined[index]])
