"""The one validation and test loop of the tasks, which counts each sample once under DDP."""

from collections.abc import Mapping
from typing import Any

import torch
from lightning.pytorch import LightningModule
from torch import Tensor
from torch.utils.data import DistributedSampler


class EvaluationLoop(LightningModule):
    """Keeps a collector for each loader of a pass, and logs its scores at the end.

    A task supplies `new_collector`, `collect` and `scores_of`.
    """

    #: The metric that picks the best checkpoint, and whether its `min` or its `max` is best.
    monitor: str
    monitor_mode: str

    def __init__(self) -> None:
        super().__init__()
        self._collectors: dict[int, Any] = {}

    def new_collector(self, length: int | None, dataloader_idx: int) -> Any:
        """Return what gathers one loader's results. Samples past `length` must not count."""
        raise NotImplementedError

    def collect(self, collector: Any, batch: Any) -> None:
        raise NotImplementedError

    def scores_of(self, collector: Any, split: str, is_main: bool) -> Mapping[str, Tensor | float]:
        """Return a loader's scores over all ranks, by their logged names. The first is main."""
        raise NotImplementedError

    def validation_step(self, batch: Any, batch_idx: int, dataloader_idx: int = 0) -> None:
        if batch_idx == 0 or dataloader_idx not in self._collectors:
            length = self._unpadded_length(dataloader_idx)
            self._collectors[dataloader_idx] = self.new_collector(length, dataloader_idx)
        self.collect(self._collectors[dataloader_idx], batch)

    test_step = validation_step

    def on_validation_epoch_end(self) -> None:
        self._log_scores("val")

    def on_test_epoch_end(self) -> None:
        self._log_scores("test")

    def _log_scores(self, split: str) -> None:
        collectors = self._collectors
        self._collectors = {}
        for index, collector in collectors.items():
            for name, value in self.scores_of(collector, split, index == 0).items():
                key = f"{name}/dataloader_idx_{index}" if index else name
                score = torch.as_tensor(value, dtype=torch.float32, device=self.device)
                shown = key.partition("/")[2] == self.monitor.partition("/")[2]
                # Lightning warns unless it reduces the value again; a maximum leaves it exact.
                self.log(key, score, prog_bar=shown, sync_dist=True, reduce_fx="max")

    def _unpadded_length(self, dataloader_idx: int) -> int | None:
        """Return how many of this rank's samples are real, or None if all are.

        `DistributedSampler` repeats samples at the end so that all ranks get equally many.
        """
        trainer = self.trainer
        loaders: Any = trainer.test_dataloaders if trainer.testing else trainer.val_dataloaders
        if isinstance(loaders, dict):
            loaders = list(loaders.values())
        loader = loaders[dataloader_idx] if isinstance(loaders, list | tuple) else loaders
        sampler = getattr(getattr(loader, "batch_sampler", None), "sampler", None)
        if not isinstance(sampler, DistributedSampler):
            return None
        return len(range(sampler.rank, len(sampler.dataset), sampler.num_replicas))  # type: ignore[arg-type]
