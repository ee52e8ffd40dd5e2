"""Showing the samples that a model gets wrong more often than those that it has learned."""

from collections.abc import Iterator
from typing import Any

import torch
from lightning.pytorch import LightningModule, Trainer
from torch import Tensor
from torch.utils.data import BatchSampler, DataLoader, DistributedSampler, RandomSampler, Sampler

from lightning_tricks.callbacks.base import Stateful, callbacks_of
from lightning_tricks.callbacks.exact_resume import ExactResume
from lightning_tricks.core.ranks import from_all_ranks

UNSEEN = -torch.inf


def weighted_order(
    losses: Tensor, easy_share: float, easy_weight: float, generator: torch.Generator
) -> Tensor:
    """Return as many indices as there are losses, in which the lowest are rarer by a factor.

    The draw is systematic, so a sample's count is within one of its due. NaN counts as hard.
    """
    count = len(losses)
    shuffled = torch.randperm(count, generator=generator)
    known = losses[~losses.isnan()].sort().values
    limit = known[int(easy_share * len(known))] if len(known) else -torch.inf
    is_easy = losses[shuffled] < limit
    weights = torch.where(is_easy, easy_weight, 1.0).double()
    ends = weights.cumsum(0) * count / weights.sum()
    points = torch.arange(count) + torch.rand((), generator=generator, dtype=torch.float64)
    drawn = shuffled[torch.searchsorted(ends, points).clamp_max(count - 1)]
    return drawn[torch.randperm(count, generator=generator)]


class HardSamples(Stateful):
    """Fill each epoch mostly with the samples whose last loss was highest.

    It needs no extra pass, and an epoch keeps its length. The module's `training_step` must leave
    each sample's loss in `self.sample_losses`, as `Classifier` does, and there must be one
    training `DataLoader` with `shuffle=True`. Wrong labels are hard too, so avoid it on noisy data.

    Args:
        start: The first epoch that is drawn by loss. Earlier losses say little.
        easy_share: The share of the samples, with the lowest losses, that count as easy.
        easy_weight: How often an easy sample is shown, beside a hard one; 1 changes nothing.
    """

    def __init__(self, start: int = 2, easy_share: float = 0.7, easy_weight: float = 0.25) -> None:
        if not (isinstance(start, int) and start >= 0):
            raise ValueError(f"start must be an epoch index, not {start}")
        if not (0 < easy_share < 1 and 0 < easy_weight <= 1):
            raise ValueError(
                f"easy_share must be in (0, 1) and easy_weight in (0, 1], not {easy_share} and "
                f"{easy_weight}"
            )
        self.easy_share = easy_share
        self.start = start
        self.easy_weight = easy_weight
        self._reset()

    def _reset(self) -> None:
        self._seed: int | None = None
        self._epoch = -1
        self._ranks = 1
        self._unknown_epoch: int | None = None
        #: Each sample's last loss before this epoch, which decides the epoch's order.
        self._losses = torch.zeros(0)
        #: Each one's highest loss in this epoch. Unlike the last, ranks can join that in any order.
        self._fresh = torch.zeros(0)
        self._waiting: list[tuple[Tensor, Tensor]] = []
        self._order: Tensor | None = None
        self._replaced: tuple[BatchSampler, Any] | None = None

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        if stage == "fit" and trainer.global_step == 0:
            self._reset()

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        count = len(_shuffled_loader(trainer).dataset)  # type: ignore[arg-type]
        if len(self._losses) != count:
            self._losses = torch.full((count,), torch.nan)
            self._fresh = torch.full((count,), UNSEEN)
        self._ranks = trainer.world_size
        if self._seed is None:
            self._seed = trainer.strategy.broadcast(torch.initial_seed() % 2**31)
        self._begin_epoch(trainer)
        # The first iterator is older than our sampler. Only `ExactResume` makes it again.
        self._unknown_epoch = None if callbacks_of(trainer, ExactResume) else trainer.current_epoch

    def _begin_epoch(self, trainer: Trainer) -> None:
        batches: Any = _shuffled_loader(trainer).batch_sampler
        if not isinstance(batches.sampler, _Order):
            self._replaced = batches, batches.sampler
            batches.sampler = _Order(self, trainer, len(batches.sampler))
        self.order(trainer, len(batches.sampler))

    def order(self, trainer: Trainer, length: int) -> Tensor:
        """Return this rank's indices in the current epoch."""
        if self._epoch != trainer.current_epoch:
            self._epoch = trainer.current_epoch
            self._losses = torch.where(self._fresh == UNSEEN, self._losses, self._fresh)
            self._fresh = torch.full_like(self._losses, UNSEEN)
            self._order = None
        if self._order is None:
            assert self._seed is not None
            generator = torch.Generator().manual_seed(self._seed + 2**31 * self._epoch)
            weight = self.easy_weight if self._epoch >= self.start else 1.0
            order = weighted_order(self._losses, self.easy_share, weight, generator)
            # As in `DistributedSampler`, the first samples fill the last round.
            places = torch.arange(length) * trainer.world_size + trainer.global_rank
            self._order = order[places % len(order)]
        return self._order

    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        losses = getattr(pl_module, "sample_losses", None)
        if not (isinstance(losses, Tensor) and losses.ndim == 1):
            raise ValueError(
                "HardSamples needs a loss for each sample of the batch in the module's "
                "sample_losses. Set that in training_step."
            )
        assert self._order is not None
        assert self._replaced is not None
        size = self._replaced[0].batch_size
        indices = self._order[batch_idx * size :][:size]
        # A batch is short where a file could not be read.
        if trainer.current_epoch != self._unknown_epoch and len(indices) == len(losses):
            self._waiting.append((indices, losses.detach()))

    def _join_losses(self) -> None:
        """Fetch the waiting losses off the device, and from all ranks."""
        if self._waiting:
            indices, losses = (torch.cat(parts) for parts in zip(*self._waiting, strict=True))
            self._fresh = self._fresh.scatter_reduce(0, indices, losses.float().cpu(), "amax")
            self._waiting.clear()
        self._fresh = torch.stack(from_all_ranks(self._fresh, self._ranks)).amax(0)

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._join_losses()

    def on_train_epoch_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._begin_epoch(trainer)

    def teardown(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        self._ranks = 1
        if self._replaced:
            batches, own = self._replaced
            batches.sampler = own
            self._replaced = None

    def on_exception(self, trainer: Trainer, pl_module: LightningModule, *_: Any) -> None:
        self.teardown(trainer, pl_module, "fit")

    def saved_state(self) -> dict[str, Any]:
        self._join_losses()
        return {
            "seed": self._seed,
            "epoch": self._epoch,
            "losses": self._losses,
            "fresh": self._fresh,
        }

    def restore_state(self, state: dict[str, Any]) -> None:
        self._seed = state["seed"]
        self._epoch = state["epoch"]
        self._losses = state["losses"].cpu()
        self._fresh = state["fresh"].cpu()
        self._order = None


class _Order(Sampler[int]):
    def __init__(self, owner: HardSamples, trainer: Trainer, length: int) -> None:
        self.owner = owner
        self.trainer = trainer
        self.length = length

    def __len__(self) -> int:
        return self.length

    def __iter__(self) -> Iterator[int]:
        return iter(self.owner.order(self.trainer, self.length).tolist())


def _shuffled_loader(trainer: Trainer) -> DataLoader[Any]:
    loader: Any = trainer.train_dataloader
    batches = getattr(loader, "batch_sampler", None)
    sampler = batches.sampler if type(batches) is BatchSampler else None
    is_shuffled = type(sampler) is RandomSampler and len(sampler) == len(loader.dataset)
    is_dealt = type(sampler) is DistributedSampler and sampler.shuffle
    if not (is_shuffled or is_dealt or isinstance(sampler, _Order)):
        raise ValueError(
            "HardSamples needs one training DataLoader with shuffle=True, and no sampler of yours."
        )
    return loader
