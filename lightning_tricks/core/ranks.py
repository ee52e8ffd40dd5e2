"""Joining what each process has seen. Every one of `ranks` processes must make the same call."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor


def from_all_ranks[Item](own: Item, ranks: int) -> list[Item]:
    values: list[Any] = [own] * ranks
    if ranks > 1:
        dist.all_gather_object(values, own)
    return values


def _dataset_order(shards: Sequence[Any]) -> Tensor:
    """Undo `DistributedSampler`, which deals samples to the ranks in turn."""
    return torch.cat([torch.arange(len(shard)) for shard in shards]).argsort(stable=True)


def in_dataset_order[Item](own: Sequence[Item], ranks: int) -> list[Item]:
    shards = from_all_ranks(own, ranks)
    joined = [item for shard in shards for item in shard]
    return [joined[index] for index in _dataset_order(shards).tolist()]


def rows_in_dataset_order(own: Tensor, ranks: int) -> Tensor:
    if ranks == 1:
        return own
    shards = from_all_ranks(own.cpu(), ranks)
    return torch.cat(shards)[_dataset_order(shards)].to(own.device)


class EvaluatedRows:
    """Collects tensors with a row for each sample of a pass. Rows past `length` are ignored."""

    def __init__(self, length: int | None, ranks: int) -> None:
        self.length = length
        self.ranks = ranks
        self.batches: list[list[Tensor]] = []

    def add(self, *columns: Tensor) -> None:
        self.batches.append([column.detach().cpu() for column in columns])

    def columns(self) -> list[Tensor]:
        """Return the rows of all ranks, in the order of the dataset."""
        own = [torch.cat(column)[: self.length] for column in zip(*self.batches, strict=True)]
        return [rows_in_dataset_order(column, self.ranks) for column in own]
