"""The one validation and test loop of the tasks, which counts each sample once under DDP."""

from collections.abc import Mapping
from typing import Any

import torch
from lightning.pytorch import LightningModule
from torch import Tensor
from torch.utils.data import DistributedSampler

from lightning_tricks.reporting.page import Cell, Section, Table, publish_report

SPLIT_TITLES = {"val": "validation", "test": "test"}


class EvaluationLoop(LightningModule):
    """Keeps a collector for each loader of a pass, and logs its scores at the end.

    A task supplies `new_collector`, `collect` and `scores_of`.
    """

    #: The metric that picks the best checkpoint, and whether its `min` or its `max` is best.
    monitor: str
    monitor_mode: str
    #: Whether `validate` and `test` write an HTML report. The commands of those names set it.
    writes_report = False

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

    def report_sections(self, collector: Any, split: str) -> list[Section]:
        """Return what the report says beside the scores. Every rank calls this."""
        return []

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
            scores = self.scores_of(collector, split, index == 0)
            if self.writes_report and index == 0 and self.trainer.state.fn != "fit":
                self._write_report(collector, split, scores)
            for name, value in scores.items():
                key = f"{name}/dataloader_idx_{index}" if index else name
                score = torch.as_tensor(value, dtype=torch.float32, device=self.device)
                shown = key.partition("/")[2] == self.monitor.partition("/")[2]
                # Lightning warns unless it reduces the value again; a maximum leaves it exact.
                self.log(
                    key,
                    score,
                    prog_bar=shown,
                    sync_dist=True,
                    reduce_fx="max",
                    add_dataloader_idx=False,
                )

    def _write_report(self, collector: Any, split: str, scores: Mapping[str, Any]) -> None:
        sections = self.report_sections(collector, split)
        if not self.trainer.is_global_zero or self.trainer.fast_dev_run:  # type: ignore[attr-defined]
            return
        rows: list[list[Cell]] = [
            [name, float(value)] for name, value in scores.items() if name.startswith(f"{split}/")
        ]
        overall = Section("Scores", table=Table(["metric", "value"], rows))
        title = f"{type(self).__name__} on the {SPLIT_TITLES[split]} split"
        publish_report(self.trainer, split, title, [overall, *sections])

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
