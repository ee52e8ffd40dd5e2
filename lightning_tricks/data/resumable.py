"""A loader that can pick up in the middle of an epoch."""

from collections.abc import Iterator
from typing import Any

import torch

from lightning_tricks.core.preserve import RandomState, rng_state, set_rng_state
from lightning_tricks.data.loading import StagedLoader


class ResumableLoader(StagedLoader):
    """A `DataLoader` that draws nothing before its first batch, and replays a resumed epoch.

    `ExactResume` is exact with a plain one too. This one also stays so when loaders are reloaded
    each epoch, and starts its workers only once in the first. With `persistent_workers` it seeds
    their global generators for each batch, so a resume is exact and loads no batch twice.

    Attributes:
        device: Where the batches are augmented.
        epoch_rng: The global generators' state when the current epoch began.
        resume_at: The number of batches after which the next pass goes on, and the state there.
    """

    device = torch.device("cpu")
    epoch_rng: RandomState | None = None
    resume_at: tuple[int, RandomState] | None = None

    def __iter__(self) -> Iterator[Any]:  # type: ignore[override]
        # As a generator this starts at the first batch, which is after the Trainer has resumed.
        resume_at = self.resume_at
        self.resume_at = None
        done, state = resume_at or (0, None)
        if resume_at and self.epoch_rng:
            set_rng_state(self.epoch_rng, self.device)
        self.epoch_rng = rng_state(self.device)
        batches = self._start(skipped=done)
        if done and state:
            set_rng_state(state, self.device)
        yield from batches
