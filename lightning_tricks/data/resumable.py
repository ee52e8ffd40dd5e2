"""A loader that can pick up in the middle of an epoch."""

from collections import deque
from collections.abc import Iterator
from itertools import islice
from typing import Any

import torch
from torch.utils.data import DataLoader

from lightning_tricks.core.preserve import RandomState, rng_state, set_rng_state


class ResumableLoader(DataLoader[Any]):
    """A `DataLoader` that draws nothing before its first batch, and replays a resumed epoch.

    `ExactResume` is exact with a plain one too. This one also stays so when loaders are reloaded
    each epoch, and starts its workers only once in the first.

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
        batches = super().__iter__()
        if done and state:
            deque(islice(batches, done), maxlen=0)
            set_rng_state(state, self.device)
        yield from batches
