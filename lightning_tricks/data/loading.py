"""A loader whose workers persist and send bytes, which become a batch on the model's device."""

import multiprocessing
import sys
from collections.abc import Callable, Iterator, Sized
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from lightning.pytorch.utilities import move_data_to_device
from lightning_utilities import apply_to_collection
from torch import Tensor
from torch.utils.data import DataLoader, Dataset, IterableDataset

from lightning_tricks.core.preserve import seed_generators, shadowed

Job = tuple[int, list[Any]]  # a seed, and the indices of a batch


@dataclass(frozen=True)
class Stages:
    """A `collate_fn` in two parts. Any other loader than ours runs both where it collates.

    Attributes:
        in_worker: Makes a compact batch.
        on_device: Converts and augments that, wherever its tensors are.
        device: Where our loader puts it between the two.
    """

    in_worker: Callable[[Any], Any]
    on_device: Callable[[Any], Any]
    device: torch.device

    def __call__(self, fetched: Any) -> Any:
        return self.on_device(self.in_worker(fetched))


def start_method(workers: int) -> str | None:
    """Return how our loaders start their workers, or None for the process's own way.

    Python's default on Linux, forkserver, runs the user's script again in each worker, imports
    torch there, and copies the images that are held in memory.
    """
    is_default = multiprocessing.get_start_method(allow_none=True) in (None, "forkserver")
    return "fork" if workers and is_default and sys.platform == "linux" else None


def unchanged(batch: Any) -> Any:
    return batch


def _unshared(tensor: Tensor) -> Tensor:
    # Each tensor in shared memory holds a file descriptor for as long as anyone keeps it.
    return tensor.clone() if tensor.device.type == "cpu" and tensor.is_shared() else tensor


class _SeededBatches(Dataset[Any]):
    """Makes a batch depend on its job alone, and not on what its worker did before."""

    def __init__(self, dataset: Any, collate: Callable[[Any], Any]) -> None:
        self.dataset = dataset
        self.collate = collate

    def __getitem__(self, index: Job) -> Any:
        seed, indices = index
        seed_generators(seed)
        if getattr(self.dataset, "__getitems__", None):
            return self.collate(self.dataset.__getitems__(indices))
        return self.collate([self.dataset[row] for row in indices])


class StagedLoader(DataLoader[Any]):
    """A `DataLoader` that honours `Stages`, and seeds its persistent workers for each batch."""

    _pool: DataLoader[Any]
    _jobs: list[Job]
    _turn: object = None

    @property
    def seeds_batches(self) -> bool:
        """Whether any batch of a pass can be made without those before it."""
        is_indexed = not isinstance(self.dataset, IterableDataset)
        return self.persistent_workers and is_indexed and isinstance(self.batch_sampler, Sized)

    def __iter__(self) -> Iterator[Any]:  # type: ignore[override]
        return self._start()

    def _start(self, skipped: int = 0) -> Iterator[Any]:
        """Begin a pass, after so many of its batches."""
        if self.seeds_batches:
            return map(self._finish, self._from_pool(self._draw_jobs()[skipped:]))
        with shadowed(self, collate_fn=self._in_worker):
            batches = super().__iter__()
        for _ in range(skipped):
            next(batches, None)
        return map(self._finish, batches)

    @property
    def _in_worker(self) -> Callable[[Any], Any]:
        return self.collate_fn.in_worker if isinstance(self.collate_fn, Stages) else self.collate_fn

    def _finish(self, batch: Any) -> Any:
        stages = self.collate_fn
        if not isinstance(stages, Stages):
            return batch
        batch = stages.on_device(move_data_to_device(batch, stages.device))
        return apply_to_collection(batch, Tensor, _unshared) if self.num_workers else batch

    def _draw_jobs(self) -> list[Job]:
        assert self.batch_sampler is not None
        drawn = int(torch.randint(2**62, (), generator=self.generator))
        # Ranks that were seeded alike must still augment differently.
        rank = torch.distributed.get_rank() if _is_distributed() else 0
        batches = list(self.batch_sampler)
        seeds = np.random.SeedSequence([drawn, rank]).generate_state(len(batches)).tolist()
        return list(zip(seeds, batches, strict=True))

    def _from_pool(self, jobs: list[Job]) -> Iterator[Any]:
        """Yield the jobs' batches. If another pass takes the workers meanwhile, take them back."""
        turn = object()
        for done in range(len(jobs)):
            if self._turn is not turn or self._iterator is None:
                self._turn = turn
                batches = self._send(jobs[done:])
            yield next(batches)

    def _send(self, jobs: list[Job]) -> Iterator[Any]:
        # Lightning ends a loader's workers through `_iterator`, and then clears it.
        if self._iterator is None:
            self._jobs = []
            self._pool = DataLoader(
                _SeededBatches(self.dataset, self._in_worker),
                batch_size=None,
                sampler=self._jobs,
                num_workers=self.num_workers,
                collate_fn=unchanged,
                pin_memory=self.pin_memory,
                timeout=self.timeout,
                worker_init_fn=self.worker_init_fn,
                multiprocessing_context=self.multiprocessing_context,
                # Starting the workers must not draw from the global generator.
                generator=torch.Generator(),
                prefetch_factor=self.prefetch_factor,
                persistent_workers=True,
            )
        self._jobs[:] = jobs
        self._iterator = iter(self._pool)
        return self._iterator


def _is_distributed() -> bool:
    return torch.distributed.is_available() and torch.distributed.is_initialized()
