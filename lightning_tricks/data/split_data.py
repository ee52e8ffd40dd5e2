"""What the DataModules share: a loader for each of three splits."""

import math
from collections.abc import Callable, Mapping
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch import LightningDataModule
from lightning.pytorch.utilities import suggested_max_num_workers
from torch.utils.data import DataLoader

from lightning_tricks.data.resumable import ResumableLoader
from lightning_tricks.storage.trusted_loading import TrustedLoading


class SplitData(TrustedLoading, LightningDataModule):
    """Serves `train`, `val` and `test` from datasets that hand out whole batches."""

    def __init__(self, root: str | Path, batch_size: int, num_workers: int | None) -> None:
        super().__init__()
        if batch_size < 1:
            raise ValueError(f"batch_size must be positive, not {batch_size}")
        self.root, self.batch_size, self.num_workers = str(root), batch_size, num_workers

    @cached_property
    def splits(self) -> Mapping[str, Any]:
        raise NotImplementedError

    @property
    def class_names(self) -> list[str]:
        raise NotImplementedError

    def dataset(self, name: str) -> Any:
        raise NotImplementedError

    def _loader(self, dataset: Any, train: bool = False) -> DataLoader[Any]:
        raise NotImplementedError

    def _split(self, name: str, remedy: str) -> Any:
        if name not in self.splits:
            remedy = "set val_fraction" if name == "val" else remedy
            raise ValueError(f"{self.root} has no {name} split. Add one, or {remedy}.")
        return self.splits[name]

    def _workers(self, default: int | None = None) -> int:
        """Return the caller's choice, or else the default, or else the free cores up to 8."""
        free_cores = suggested_max_num_workers(self.trainer.num_devices if self.trainer else 1)
        return next(n for n in (self.num_workers, default, min(8, free_cores)) if n is not None)

    def _batched(
        self, dataset: Any, train: bool, workers: int, finish: Callable[[Any], Any]
    ) -> DataLoader[Any]:
        share = math.ceil(len(dataset) / (self.trainer.world_size if self.trainer else 1))
        return (ResumableLoader if train else DataLoader)(
            dataset,
            batch_size=self.batch_size,
            shuffle=train,
            # A last batch of a few images is a noisy step, and one image breaks BatchNorm.
            drop_last=train and share > self.batch_size,
            num_workers=workers,
            collate_fn=finish,
            pin_memory=workers > 0 and torch.cuda.is_available(),
        )

    def train_dataloader(self) -> DataLoader[Any]:
        return self._loader(self.dataset("train"), train=True)

    def val_dataloader(self) -> Any:
        if "val" not in self.splits and self.trainer and self.trainer.state.fn == "fit":
            return []
        return self._loader(self.dataset("val"))

    def test_dataloader(self) -> DataLoader[Any]:
        return self._loader(self.dataset("test"))
