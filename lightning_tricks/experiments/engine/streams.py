"""Giving the data and the model separate random numbers, so that variants share what they can.

The global generators are left to the data: its order and its augmentation. Whatever a step, a
validation or a callback draws comes from a seed of its own. So dropout changes no batch, and a
run that draws nothing there is exactly the run that it would be outside a study.
"""

import hashlib
from collections.abc import Callable
from typing import Any

import torch
from lightning.pytorch import LightningModule, Trainer

from lightning_tricks.callbacks.base import Callback
from lightning_tricks.core.preserve import RandomState, rng_state, seed_generators, set_rng_state

CPU = torch.device("cpu")


def plain_generators() -> dict[str, Any]:
    """Return the global generators of the CPU as data that JSON takes."""
    state = rng_state(CPU)
    return state | {"torch": state["torch"].numpy().tobytes().hex()}


def take_over_generators(plain: dict[str, Any]) -> None:
    version, words, gauss = plain["python"]
    state = {
        "python": (version, tuple(words), gauss),
        "numpy": tuple(plain["numpy"]),
        "torch": torch.frombuffer(bytearray.fromhex(plain["torch"]), dtype=torch.uint8),
    }
    set_rng_state(state, CPU)


class Opener(Callback):
    """Comes before the other callbacks, and puts the data's generators aside."""

    def __init__(self) -> None:
        self._kept: RandomState | None = None
        self._device = CPU
        self._seed = 0

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        # Not the study's seed: a project that pins its own must show as one that does not vary.
        self._seed = torch.initial_seed()
        self._open(trainer, "fit")

    def _open(self, trainer: Trainer, *moment: object) -> None:
        # A skipped batch gets no `on_train_batch_end`.
        self.close()
        self._device = trainer.strategy.root_device
        self._kept = rng_state(self._device)
        described = repr((self._seed, trainer.global_rank, *moment)).encode()
        seed = int.from_bytes(hashlib.sha256(described).digest()[:4], "little")
        seed_generators(seed)

    def close(self) -> None:
        if self._kept:
            set_rng_state(self._kept, self._device)
            self._kept = None

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._open(trainer, "start")

    def on_train_epoch_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._open(trainer, "epoch", trainer.current_epoch)

    def on_train_batch_start(
        self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int
    ) -> None:
        self._open(trainer, "batch", trainer.current_epoch, batch_idx)

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._open(trainer, "epoch end", trainer.current_epoch)

    def on_validation_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if trainer.state.fn == "fit":
            self._open(trainer, "validation", trainer.global_step)

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        # The last weights score the same, whether a validation or the referee scores them.
        self._open(trainer, "validation", trainer.global_step)


class Closer(Callback):
    """Comes after the other callbacks, and gives the data its generators back."""

    def __init__(self, close: Callable[[], None]) -> None:
        self.close = close

    def on_fit_start(self, *_: Any, **__: Any) -> None:
        self.close()

    on_train_start = on_train_epoch_start = on_train_batch_end = on_fit_start
    on_train_epoch_end = on_validation_end = on_train_end = on_exception = on_fit_start
