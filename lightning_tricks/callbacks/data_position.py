"""Bringing a plain training loader back to the batch at which a checkpoint was saved.

Lightning makes the first iterator of a fit before a callback could restore the generators, and has
no hook between an epoch's announcement and its first batch. So this stands in for one.
"""

import math
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import torch
from lightning.pytorch import Trainer
from lightning.pytorch.utilities import CombinedLoader, rank_zero_warn
from torch.utils.data import DataLoader, IterableDataset

from lightning_tricks.core.preserve import rng_state, set_rng_state

#: The global generators under `rng`, and the loaders' own under `generators`.
Draws = dict[str, Any]


def training_loaders(trainer: Trainer) -> list[Any]:
    given = trainer.train_dataloader
    return [] if given is None else CombinedLoader(given).flattened


def _own_generators(trainer: Trainer) -> list[torch.Generator]:
    owners = []
    for loader in training_loaders(trainer):
        batch_sampler = getattr(loader, "batch_sampler", None)
        owners += [loader, batch_sampler]
        owners += [getattr(owner, "sampler", None) for owner in (loader, batch_sampler)]
    generators = [getattr(owner, "generator", None) for owner in owners]
    return [found for found in dict.fromkeys(generators) if isinstance(found, torch.Generator)]


def drawing_workers(trainer: Trainer) -> list[int]:
    """Count each loader's workers. Where they are seeded for each batch, many draw like one."""
    counts = []
    for loader in training_loaders(trainer):
        workers = getattr(loader, "num_workers", 0)
        counts.append(min(workers, 1) if getattr(loader, "seeds_batches", False) else workers)
    return counts


def current_draws(trainer: Trainer) -> Draws:
    return {
        "rng": rng_state(trainer.lightning_module.device),
        "generators": [generator.get_state() for generator in _own_generators(trainer)],
    }


def restore_draws(trainer: Trainer, draws: Draws) -> None:
    set_rng_state(draws["rng"], trainer.lightning_module.device)
    states = draws.get("generators", [])
    for generator, state in zip(_own_generators(trainer), states, strict=False):
        generator.set_state(state.cpu().clone())


class DataPosition:
    """Notes how each epoch began, and replays a resumed one up to its checkpoint.

    Args:
        trainer: A Trainer that is about to train.
        saved: What `ExactResume` stored for this rank, if the run resumes.

    Attributes:
        beginning: The generators before the epoch's `iterator` was made, if they are known, and
            before its `first_batch`.
    """

    def __init__(self, trainer: Trainer, saved: dict[str, Any] | None) -> None:
        self.beginning: dict[str, Draws | None] | None = None
        self._trainer = trainer
        self._saved = saved
        self._loop = trainer.fit_loop.epoch_loop
        self._lightnings_start: Callable[[Any], None] = self._loop.on_run_start
        vars(self._loop)["on_run_start"] = self._start_epoch
        if saved:
            vars(self._loop)["reset"] = self._reset_quietly

    def close(self) -> None:
        """Leave the Trainer as it was, and let go of it. `beginning` stays."""
        if hasattr(self, "_loop"):
            vars(self._loop).pop("on_run_start", None)
            vars(self._loop).pop("reset", None)
            del self._loop
            del self._trainer
            del self._lightnings_start

    def _reset_quietly(self) -> None:
        """Lightning cannot know that the epoch is replayed. Where it is not, we say why."""
        del vars(self._loop)["reset"]
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".*ended before the epoch ended")
            self._loop.reset()

    def _start_epoch(self, fetcher: Any) -> None:
        saved = self._saved
        self._saved = None
        if saved:
            self._resume_epoch(fetcher, saved)
            return
        before: Draws | None = current_draws(self._trainer)
        if self._trainer.current_epoch == 0:
            # Workers are seeded, and sent their first samples, as soon as their iterator is made.
            if any(map(_has_workers, self._loaders)) and self._can_restart():
                iter(fetcher)
            else:
                before = None
        self._lightnings_start(fetcher)
        self.beginning = {"iterator": before, "first_batch": current_draws(self._trainer)}

    def _resume_epoch(self, fetcher: Any, saved: dict[str, Any]) -> None:
        trainer = self._trainer
        done = self._loop.batch_progress.current.ready
        if cause := self._inexact_cause(saved, 0 < done < trainer.num_training_batches):
            rank_zero_warn(f"ExactResume may not be exact: {cause}")
        if done:
            self.beginning = saved.get("beginning")
            self._replay(fetcher, done)
        else:
            before = current_draws(trainer)
            if self._can_restart():
                iter(fetcher)
            self.beginning = {"iterator": before, "first_batch": current_draws(trainer)}
        self._lightnings_start(fetcher)
        # Lightning may yet start a validation loader, to count its batches, which draws a seed.
        fetcher.iterator = _after_restoring(trainer, current_draws(trainer), fetcher.iterator)

    @property
    def _loaders(self) -> list[Any]:
        return training_loaders(self._trainer)

    def _can_restart(self) -> bool:
        """Tell whether a new iterator loses neither a restored position nor a stream's samples."""
        return all(
            (isinstance(loader, DataLoader) or hasattr(loader, "__len__"))
            and not hasattr(loader, "state_dict")
            for loader in self._loaders
        )

    def _replay(self, fetcher: Any, done: int) -> None:
        trainer = self._trainer
        if done >= trainer.num_training_batches or not self._can_restart():
            return
        now = current_draws(trainer)
        beginning = self.beginning or {}
        first_batch = beginning.get("first_batch") or now
        if all(hasattr(loader, "resume_at") for loader in self._loaders):
            # These replay themselves, and bring back the global generators as they do.
            restore_draws(trainer, first_batch | {"rng": now["rng"]})
            return
        restore_draws(trainer, beginning.get("iterator") or now)
        iter(fetcher)
        restore_draws(trainer, first_batch)
        for _ in range(done):
            next(fetcher, None)
        # Lightning goes on to add the batches that are done.
        fetcher.fetched -= done
        restore_draws(trainer, now)

    def _inexact_cause(self, saved: dict[str, Any], within_epoch: bool) -> str | None:
        loaders = self._loaders
        if all(hasattr(loader, "state_dict") for loader in loaders):
            return None
        if any(map(_has_unseeded_workers, loaders)):
            return (
                "what persistent workers draw cannot be restored. Use a ResumableLoader, or set "
                "persistent_workers=False."
            )
        workers = drawing_workers(self._trainer)
        if (saved.get("workers") or workers) != workers:
            return (
                "the checkpoint was trained with another number of workers, which draws other "
                "random numbers. Set num_workers as it was."
            )
        if not self._can_restart():
            return "a training loader can be neither started again nor restored. Use DataLoaders."
        lengths = {_length(loader) for loader in loaders}
        if within_epoch and len(lengths) > 1:
            return "the training loaders differ in length. Resume from the end of an epoch."
        if within_epoch and any(map(_streams_in_this_process, loaders)):
            return "what a stream draws between steps cannot be replayed. Give it a worker."
        if all(hasattr(loader, "resume_at") for loader in loaders):
            return None
        if self._trainer.reload_dataloaders_every_n_epochs:  # type: ignore[attr-defined]
            return "reloading a plain DataLoader draws random numbers. Use a ResumableLoader."
        if within_epoch and not saved.get("beginning"):
            return "the checkpoint does not say how its epoch began. Resume from an epoch's end."
        return None


def _after_restoring(trainer: Trainer, draws: Draws, batches: Iterator[Any]) -> Iterator[Any]:
    restore_draws(trainer, draws)
    # A `for` would call `iter`, which starts Lightning's iterator again.
    while (batch := next(batches, None)) is not None:
        yield batch


def _has_workers(loader: Any) -> bool:
    return getattr(loader, "num_workers", 0) > 0


def _has_unseeded_workers(loader: Any) -> bool:
    persist = getattr(loader, "persistent_workers", False)
    return persist and not getattr(loader, "seeds_batches", False)


def _streams_in_this_process(loader: Any) -> bool:
    is_stream = isinstance(getattr(loader, "dataset", None), IterableDataset)
    return is_stream and not _has_workers(loader)


def _length(loader: Any) -> float:
    try:
        return len(loader)
    except TypeError:
        return math.inf
