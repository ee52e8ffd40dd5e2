"""Resuming with the random numbers and the batches that an uninterrupted run would have had."""

from typing import Any

from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.utilities import rank_zero_warn

from lightning_tricks.callbacks.base import Callback
from lightning_tricks.callbacks.data_position import (
    DataPosition,
    Draws,
    current_draws,
    drawing_workers,
    restore_draws,
    training_loaders,
)
from lightning_tricks.core.ranks import from_all_ranks
from lightning_tricks.storage.formats import FORMAT_VERSION, require_known_version

KEY = "lightning_tricks_resume"


class ExactResume(Callback):
    """Save each rank's random generators in checkpoints, and restore them. Lightning does not.

    A run then goes on with the batches and random numbers that it would have had, with any
    `DataLoader`. Within an epoch, the batches up to the checkpoint are loaded again and dropped.
    Where that cannot be exact, as with a plain loader's persistent workers, a warning says why.
    Validation is made to leave no trace on the generators, since a resumed run may skip one.
    """

    def __init__(self) -> None:
        self._batches = 0
        self._pending: dict[str, Any] | None = None
        self._after_batch: Draws | None = None
        self._position: DataPosition | None = None

    def _loaders(self, trainer: Trainer) -> list[Any]:
        """Return the training loaders if all of them replay themselves."""
        loaders = training_loaders(trainer)
        return loaders if all(hasattr(loader, "resume_at") for loader in loaders) else []

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        state = self._pending
        self._pending = None
        self._release()
        self._position = DataPosition(trainer, state)
        for loader in self._loaders(trainer):
            loader.device = pl_module.device
        if not state:
            return
        restore_draws(trainer, state)
        if state.get("awaits_validation"):
            rank_zero_warn(
                "The checkpoint is from an epoch's last batch, and Lightning skips that epoch's "
                "validation. Whatever follows a metric, such as ReduceLROnPlateau, misses a score."
            )
        now = state["rng"]
        # From an epoch's last batch, Lightning goes on to the next epoch without announcing it.
        within = state["epoch"] == trainer.current_epoch
        self._batches = state["batches"] if within else 0
        for loader, began in zip(self._loaders(trainer), state["epoch_rng"], strict=False):
            loader.epoch_rng = began if within else now
            loader.resume_at = loader.epoch_rng and (self._batches, now)

    def _release(self) -> None:
        if self._position:
            self._position.close()

    def on_exception(self, *_: Any) -> None:
        self._release()

    def teardown(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        self._release()

    def on_train_epoch_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        # Lightning does not call this for an epoch that it resumes in the middle.
        self._batches = 0
        for loader in self._loaders(trainer):
            loader.resume_at = None

    def on_train_batch_start(
        self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int
    ) -> None:
        self._batches = batch_idx + 1

    def on_train_batch_end(self, trainer: Trainer, pl_module: LightningModule, *_: Any) -> None:
        # No later hook will do: a validation loader draws its seed before `on_validation_start`.
        self._after_batch = current_draws(trainer)

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        state = self._after_batch
        self._after_batch = None
        if state and trainer.state.fn == "fit" and not trainer.sanity_checking:
            restore_draws(trainer, state)

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._after_batch = None

    def _awaits_validation(self, trainer: Trainer) -> bool:
        every = trainer.check_val_every_n_epoch
        is_due = trainer.enable_validation and every and (trainer.current_epoch + 1) % every == 0
        return bool(self._after_batch and trainer.is_last_batch and is_due)

    def on_save_checkpoint(
        self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]
    ) -> None:
        own = current_draws(trainer) | {
            "epoch_rng": [loader.epoch_rng for loader in self._loaders(trainer)],
            "batches": self._batches,
            "workers": drawing_workers(trainer),
            "awaits_validation": self._awaits_validation(trainer),
            "beginning": self._position.beginning if self._position else None,
        }
        checkpoint[KEY] = {
            "version": FORMAT_VERSION,
            "ranks": from_all_ranks(own, trainer.world_size),
        }

    def on_load_checkpoint(
        self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]
    ) -> None:
        super().on_load_checkpoint(trainer, pl_module, checkpoint)
        if trainer.state.fn != "fit":
            return
        saved = checkpoint.get(KEY)
        if not saved:
            rank_zero_warn("ExactResume restores nothing: the checkpoint was saved without it.")
            return
        require_known_version(saved["version"])
        if len(saved["ranks"]) != trainer.world_size:
            rank_zero_warn(
                f"ExactResume restores nothing: the checkpoint is of {len(saved['ranks'])} "
                f"rank(s), and this run has {trainer.world_size}."
            )
            return
        self._pending = saved["ranks"][trainer.global_rank] | {"epoch": checkpoint["epoch"]}
