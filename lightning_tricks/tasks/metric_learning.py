"""Learning an embedding in which images of a class lie together."""

from typing import Any

import torch
from lightning.pytorch.cli import LRSchedulerCallable, OptimizerCallable
from lightning.pytorch.utilities import rank_zero_warn
from lightning.pytorch.utilities.types import OptimizerLRScheduler
from torch import Tensor, nn

from lightning_tricks.core.ranks import EvaluatedRows
from lightning_tricks.data.batches import Batch
from lightning_tricks.deploy.exported import Exported
from lightning_tricks.losses import TripletLoss
from lightning_tricks.losses.metric import draw_triplets
from lightning_tricks.optim.groups import decay_groups
from lightning_tricks.tasks.exports import embedding_export
from lightning_tricks.tasks.step_parts import step_part
from lightning_tricks.tasks.task import Interval, Task


def nearest_neighbour_accuracy(embeddings: Tensor, labels: Tensor) -> Tensor:
    """Return the share of samples whose nearest other sample has their label."""
    nearest = []
    for start in range(0, len(labels), 1024):
        distances = torch.cdist(embeddings[start : start + 1024], embeddings)
        distances.diagonal(start).fill_(torch.inf)
        nearest.append(distances.argmin(1))
    return (labels[torch.cat(nearest)] == labels).float().mean()


class MetricLearner(Task):
    """Train any network as a triplet network, on random triplets within each batch.

    Validation and test log `neighbour_accuracy`, each image being looked up among the others.

    Args:
        network: Maps images to embeddings.
        loss: Takes the near and the far distances; by default `TripletLoss`.
        optimizer: Makes an optimizer from parameter groups; by default AdamW.
        scheduler: Makes a learning-rate scheduler.
        scheduler_interval: When the scheduler is stepped, as in `Classifier`.
        compile: Compile the training step, as in `Classifier`.
    """

    monitor = "val/neighbour_accuracy"
    monitor_mode = "max"

    def __init__(
        self,
        network: nn.Module,
        loss: nn.Module | None = None,
        optimizer: OptimizerCallable | None = None,
        scheduler: LRSchedulerCallable | None = None,
        scheduler_interval: Interval | None = None,
        compile: bool = False,
    ) -> None:
        super().__init__(compile)
        self.network, self.loss = network, loss or TripletLoss()
        self.make_optimizer, self.make_scheduler = optimizer or torch.optim.AdamW, scheduler
        self.scheduler_interval = scheduler_interval

    def forward(self, images: Tensor) -> Tensor:
        return self.network(images).float()

    def configure_optimizers(self) -> OptimizerLRScheduler:
        optimizer = self.make_optimizer(decay_groups(self))
        return self.scheduled(optimizer, self.make_scheduler, self.scheduler_interval)

    @step_part
    def _triplet_loss(
        self, embeddings: Tensor, anchors: Tensor, near: Tensor, far: Tensor
    ) -> Tensor:
        own = embeddings[anchors]
        return self.loss(
            torch.pairwise_distance(own, embeddings[near]),
            torch.pairwise_distance(own, embeddings[far]),
        )

    def training_step(self, batch: Batch, batch_idx: int) -> Tensor:
        images, labels = batch
        # The draw waits for the device, which costs least before any work is queued.
        anchors, near, far = draw_triplets(labels)
        embeddings = self(images)
        if not len(anchors):
            rank_zero_warn("A batch holds no triplet. Shuffle the data, or raise the batch size.")
            return 0 * embeddings.sum()
        loss = self._triplet_loss(embeddings, anchors, near, far)
        self.log_epoch_means({"train/loss": loss}, len(anchors))
        self.log_step(loss)
        return loss

    def new_collector(self, length: int | None, dataloader_idx: int) -> EvaluatedRows:
        return EvaluatedRows(length, self.trainer.world_size)

    def collect(self, collector: EvaluatedRows, batch: Batch) -> None:
        collector.add(self(batch[0]), batch[1])

    def scores_of(self, collector: EvaluatedRows, split: str, is_main: bool) -> dict[str, Tensor]:
        return {f"{split}/neighbour_accuracy": nearest_neighbour_accuracy(*collector.columns())}

    def predict_step(
        self, batch: Batch | Tensor, batch_idx: int, dataloader_idx: int = 0
    ) -> Tensor:
        return self(batch if isinstance(batch, Tensor) else batch[0])

    def exported(self, data: Any) -> Exported:
        return embedding_export(self, data)
