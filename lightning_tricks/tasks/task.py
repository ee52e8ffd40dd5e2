"""What the tasks share: rebuilding from a checkpoint, scheduling and exact logging."""

from typing import Any, Literal

from lightning.pytorch import Callback, LightningModule
from lightning.pytorch.cli import LRSchedulerCallable
from lightning.pytorch.utilities import rank_zero_warn
from lightning.pytorch.utilities.types import OptimizerLRScheduler
from torch import Tensor
from torch.optim import Optimizer
from torch.optim.lr_scheduler import CyclicLR, OneCycleLR, ReduceLROnPlateau
from torch.utils.data import DistributedSampler

from lightning_tricks.callbacks import ExactResume, LearningCurves
from lightning_tricks.optim import BurnIn, WarmupDecay
from lightning_tricks.optim.groups import use_fused_kernels
from lightning_tricks.storage.formats import FORMAT_KEY, FORMAT_VERSION
from lightning_tricks.storage.specs import UNSAVED
from lightning_tricks.storage.trusted_loading import INSTANTIATOR, TrustedLoading

Interval = Literal["step", "epoch"]


class Task(TrustedLoading, LightningModule):
    """A LightningModule whose checkpoints hold only plain data and are enough to rebuild it."""

    #: The metric that picks the best checkpoint, and whether more of it is better.
    monitor: str
    monitor_mode: str

    def record_arguments(self, described: dict[str, Any]) -> None:
        """Save the result of `describe_arguments` as hyperparameters."""
        # This entry makes `load_from_checkpoint` build each `class_path` as LightningCLI does.
        instantiator = {"_instantiator": INSTANTIATOR}
        # A subclass adds to what its parent recorded.
        if unsaved := {*self.hparams.get(UNSAVED, []), *described.get(UNSAVED, [])}:
            described = described | {UNSAVED: sorted(unsaved)}
        self.save_hyperparameters(described | instantiator)

    def adopt_arguments(self, described: dict[str, Any]) -> None:
        """Take from a config the arguments that could not be described from their values."""
        unsaved = self.hparams.pop(UNSAVED, [])
        self.hparams.update(
            {k: described[k] for k in unsaved if isinstance(described.get(k), dict)}
        )
        if unsaved := [name for name in unsaved if name not in self.hparams]:
            self.hparams[UNSAVED] = unsaved

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        checkpoint[FORMAT_KEY] = FORMAT_VERSION

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        if checkpoint.get(FORMAT_KEY, 0) > FORMAT_VERSION:
            raise ValueError("The checkpoint was written by a newer lightning_tricks. Upgrade it.")
        saved = checkpoint.get(self.CHECKPOINT_HYPER_PARAMS_KEY, {})
        self.adopt_arguments(saved)
        given = {*saved, *self.hparams.get(UNSAVED, [])}
        if lost := [name for name in saved.get(UNSAVED, []) if name not in given]:
            rank_zero_warn(
                f"The checkpoint could not store {', '.join(lost)}. Unless you pass it again, "
                "further training uses another. A class or a functools.partial can be stored."
            )

    def default_callbacks(self) -> list[Callback]:
        """Return the callbacks that run unless the Trainer has its own of the same class."""
        return [ExactResume(), LearningCurves()]

    def configure_callbacks(self) -> list[Callback]:
        present = self.trainer.callbacks  # type: ignore[attr-defined]
        defaults = self.default_callbacks()
        return [new for new in defaults if not any(isinstance(old, type(new)) for old in present)]

    def scheduled(
        self, optimizer: Optimizer, make: LRSchedulerCallable | None, interval: Interval | None
    ) -> OptimizerLRScheduler:
        """Return an optimizer and its scheduler in the form of `configure_optimizers`."""
        use_fused_kernels(optimizer)
        if make is None:
            return optimizer
        scheduler = make(optimizer)
        if isinstance(scheduler, WarmupDecay) and scheduler.total_steps is None:
            steps = self.trainer.estimated_stepping_batches
            if not 0 <= steps < float("inf"):
                raise ValueError(
                    "WarmupDecay needs the length of the run. Set Trainer's max_steps."
                )
            scheduler.fit_to(max(1, int(steps)))
        per_batch = isinstance(scheduler, WarmupDecay | BurnIn | OneCycleLR | CyclicLR)
        config: Any = {
            "scheduler": scheduler,
            "interval": interval or ("step" if per_batch else "epoch"),
        }
        if isinstance(scheduler, ReduceLROnPlateau):
            default = self.monitor if scheduler.mode == self.monitor_mode else "val/loss"
            config["monitor"] = getattr(scheduler, "monitor", default)
        return {"optimizer": optimizer, "lr_scheduler": config}

    @property
    def datamodule(self) -> Any:
        return getattr(self.trainer, "datamodule", None)

    def class_names(self, count: int) -> list[str]:
        """Return the datamodule's names for `count` classes, or else their numbers."""
        names = list(getattr(self.datamodule, "class_names", []))[:count]
        return names + [str(index) for index in range(len(names), count)]

    def unpadded_length(self, dataloader_idx: int) -> int | None:
        """Return how many of this rank's evaluation samples are real, or None if all are.

        `DistributedSampler` repeats samples at the end so that all ranks get equally many.
        """
        trainer = self.trainer
        loaders: Any = trainer.test_dataloaders if trainer.testing else trainer.val_dataloaders
        if isinstance(loaders, dict):
            loaders = list(loaders.values())
        loader = loaders[dataloader_idx] if isinstance(loaders, list | tuple) else loaders
        sampler = getattr(getattr(loader, "batch_sampler", None), "sampler", None)
        if not isinstance(sampler, DistributedSampler):
            return None
        return len(range(sampler.rank, len(sampler.dataset), sampler.num_replicas))  # type: ignore[arg-type]

    def log_epoch_means(self, values: dict[str, Tensor], batch_size: int) -> None:
        """Log means over the samples of an epoch, on all ranks."""
        self.log_dict(values, on_step=False, on_epoch=True, sync_dist=True, batch_size=batch_size)

    def log_step(self, loss: Tensor) -> None:
        self.log("batch_loss", loss, prog_bar=True)
        self.log("lr", self.trainer.optimizers[0].param_groups[0]["lr"])

    def log_agreed(self, name: str, value: Tensor, prog_bar: bool = False) -> None:
        """Log a value that is already the same on all ranks."""
        # Lightning warns unless it reduces the value again; a maximum leaves it exact.
        self.log(name, value, prog_bar=prog_bar, sync_dist=True, reduce_fx="max")
