"""Resuming with the random numbers and the batches that an uninterrupted run would have had."""

from typing import Any

from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.utilities import CombinedLoader

from lightning_tricks.callbacks.base import Callback
from lightning_tricks.core.preserve import RandomState, rng_state, set_rng_state
from lightning_tricks.core.ranks import from_all_ranks
from lightning_tricks.storage.formats import FORMAT_VERSION, require_known_version

KEY = "lightning_tricks_resume"


class ExactResume(Callback):
    """Save each rank's random generators in checkpoints, and restore them. Lightning does not.

    From the middle of an epoch, the training loader must be a `ResumableLoader`, as those of our
    DataModules are, or restore itself. With another number of ranks nothing is restored.
    Validation is made to leave no trace on the generators, since a resumed run may skip one.
    """

    def __init__(self) -> None:
        self._batches = 0
        self._pending: dict[str, Any] | None = None
        self._after_batch: RandomState | None = None

    def _loaders(self, trainer: Trainer) -> list[Any]:
        given = trainer.train_dataloader
        loaders = [] if given is None else CombinedLoader(given).flattened
        return [loader for loader in loaders if hasattr(loader, "resume_at")]

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        state, self._pending = self._pending, None
        for loader in self._loaders(trainer):
            loader.device = pl_module.device
        if not state:
            return
        now = state["rng"]
        set_rng_state(now, pl_module.device)
        # From an epoch's last batch, Lightning goes on to the next epoch without announcing it.
        within = state["epoch"] == trainer.current_epoch
        self._batches = state["batches"] if within else 0
        for loader, began in zip(self._loaders(trainer), state["epoch_rng"], strict=False):
            loader.epoch_rng = began if within else now
            loader.resume_at = loader.epoch_rng and (self._batches, now)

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
        self._after_batch = rng_state(pl_module.device)

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        state, self._after_batch = self._after_batch, None
        if state and trainer.state.fn == "fit" and not trainer.sanity_checking:
            set_rng_state(state, pl_module.device)

    def on_save_checkpoint(
        self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]
    ) -> None:
        began = [loader.epoch_rng for loader in self._loaders(trainer)]
        own = {"rng": rng_state(pl_module.device), "epoch_rng": began, "batches": self._batches}
        checkpoint[KEY] = {
            "version": FORMAT_VERSION,
            "ranks": from_all_ranks(own, trainer.world_size),
        }

    def on_load_checkpoint(
        self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]
    ) -> None:
        super().on_load_checkpoint(trainer, pl_module, checkpoint)
        if trainer.state.fn == "fit" and (saved := checkpoint.get(KEY)):
            require_known_version(saved["version"])
            if len(saved["ranks"]) == trainer.world_size:
                self._pending = saved["ranks"][trainer.global_rank] | {"epoch": checkpoint["epoch"]}
