"""What the tasks share: rebuilding from a checkpoint, scheduling and logging."""

from collections.abc import Collection
from typing import IO, Any, Literal, Self

import torch
from lightning.pytorch import Callback
from lightning.pytorch.cli import LRSchedulerCallable
from lightning.pytorch.utilities import rank_zero_warn
from lightning.pytorch.utilities.types import OptimizerLRScheduler
from torch import Tensor
from torch.optim import Optimizer
from torch.optim.lr_scheduler import CyclicLR, OneCycleLR, ReduceLROnPlateau

from lightning_tricks.callbacks import ExactResume, LearningCurves
from lightning_tricks.callbacks.checkpoint_editing import describe_weights
from lightning_tricks.callbacks.finite_weights import FiniteWeights
from lightning_tricks.callbacks.progress import UNTIMED_STEPS, steps_in_time, timers
from lightning_tricks.optim import BurnIn, WarmupDecay
from lightning_tricks.optim.groups import use_fused_kernels
from lightning_tricks.storage.checkpoints import Checkpoint
from lightning_tricks.storage.described import Described
from lightning_tricks.storage.formats import (
    CLASSES_KEY,
    FORMAT_KEY,
    FORMAT_VERSION,
    require_known_version,
)
from lightning_tricks.storage.paths import PathLike
from lightning_tricks.storage.specs import UNSAVED, class_path
from lightning_tricks.tasks.evaluation_loop import EvaluationLoop
from lightning_tricks.tasks.step_parts import Compiler, step_part

Interval = Literal["step", "epoch"]

# Other modules may call `view` on a feature map, which fails in channels-last layout, or `numpy`
# on a tensor, which fails in bf16.
KNOWN_NETWORKS = ("lightning_tricks.", "timm.", "torchvision.")


class Task(Described, EvaluationLoop):
    """A LightningModule whose checkpoints hold only plain data and are enough to rebuild it.

    Args:
        compile: In training, run `forward` and each method marked `step_part` compiled.
    """

    config_section = "model"
    #: Whether the network meets so few shapes that cuDNN should try all its kernels on each.
    has_steady_shapes = True

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        if "forward" in vars(cls):
            cls.forward = step_part(cls.forward)  # type: ignore[method-assign]

    def __init__(self, compile: bool = False) -> None:
        super().__init__()
        self.compiles = compile
        self.compiler = Compiler()
        self.record_arguments()
        self._has_new_score = False
        self._fits_schedule = False
        self._planned: int | None = None

    @classmethod
    def load_from_checkpoint(  # type: ignore[override]
        cls,
        checkpoint_path: PathLike | IO[bytes],
        map_location: torch.device | str | None = None,
        strict: bool = True,
        weights_only: bool | None = True,
        trust: Collection[str] = (),
        **kwargs: Any,
    ) -> Self:
        """Rebuild the module with the weights that the checkpoint serves.

        Args:
            checkpoint_path: A file, a URL that fsspec opens, or a binary stream.
            map_location: The device to move it to; by default it is on the CPU.
            strict: Refuse a checkpoint that lacks weights of the module, or has others.
            weights_only: As in Lightning, but nothing is unpickled either way.
            trust: Packages whose classes the checkpoint may name, beside the known ones.
            **kwargs: Constructor arguments that replace the stored ones.
        """
        checkpoint = Checkpoint.read(checkpoint_path)
        module = cls.rebuilt(checkpoint, trust, kwargs)
        checkpoint.restore_module(module, strict)
        return module.to(map_location) if map_location else module

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        checkpoint[FORMAT_KEY] = FORMAT_VERSION
        checkpoint[self.CHECKPOINT_HYPER_PARAMS_KEY] = self.stored_arguments()
        checkpoint.setdefault(CLASSES_KEY, {"model": class_path(self)})
        # An exported checkpoint comes from no Trainer.
        if "loops" in checkpoint:
            describe_weights(self.trainer, checkpoint)

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        require_known_version(checkpoint.get(FORMAT_KEY, 0))
        saved = checkpoint.get(self.CHECKPOINT_HYPER_PARAMS_KEY, {})
        self.adopt_arguments(saved)
        given = {*saved, *self.hparams.get(UNSAVED, [])}
        if lost := [name for name in saved.get(UNSAVED, []) if name not in given]:
            rank_zero_warn(
                f"The checkpoint could not store {', '.join(lost)}. Unless you pass it again, "
                "further training uses another. A class or a functools.partial can be stored."
            )

    @property
    def mixed_precision(self) -> bool:
        """Whether the commands may choose half precision: not once a user's own code takes part."""
        homes = (type(module).__module__ for module in self.modules())
        return all(home.startswith((*KNOWN_NETWORKS, "torch.")) for home in homes)

    def restored_arguments(self, training: bool) -> list[str]:
        """Name the arguments that a checkpoint's state overrules, in a resumed fit or otherwise."""
        of_training = [name for name in self.hparams if name.endswith(("optimizer", "scheduler"))]
        return of_training if training else []

    def default_callbacks(self) -> list[Callback]:
        """Return the callbacks that run unless the Trainer has its own of the same class."""
        return [ExactResume(), FiniteWeights(), LearningCurves()]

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
            self._fits_schedule = True
            self._planned = self._planned_steps()
            scheduler.fit_to(self._planned or UNTIMED_STEPS)
        per_batch = isinstance(scheduler, WarmupDecay | BurnIn | OneCycleLR | CyclicLR)
        config: Any = {
            "scheduler": scheduler,
            "interval": interval or ("step" if per_batch else "epoch"),
        }
        if isinstance(scheduler, ReduceLROnPlateau):
            default = self.monitor if scheduler.mode == self.monitor_mode else "val/loss"
            config["monitor"] = getattr(scheduler, "monitor", default)
            # Where validation goes by steps, an epoch may end before the first score.
            config["frequency"] = self.trainer.check_val_every_n_epoch or 1
            config["strict"] = self.trainer.check_val_every_n_epoch is not None
        return {"optimizer": optimizer, "lr_scheduler": config}

    def _planned_steps(self) -> int | None:
        """Return the length of the run, or None if only time limits it."""
        steps = self.trainer.estimated_stepping_batches
        if 0 <= steps < float("inf"):
            return max(1, int(steps))
        if not timers(self.trainer):
            raise ValueError(
                "WarmupDecay needs the length of the run. Set Trainer's max_steps or max_time."
            )
        return None

    def on_validation_end(self) -> None:
        self._has_new_score = not self.trainer.sanity_checking

    def lr_scheduler_step(self, scheduler: Any, metric: Any) -> None:
        by_steps = self.trainer.check_val_every_n_epoch is None
        # An old score, met again, would count as an epoch without progress.
        if isinstance(scheduler, ReduceLROnPlateau) and by_steps and not self._has_new_score:
            return
        self._has_new_score = False
        if isinstance(scheduler, WarmupDecay) and self._fits_schedule:
            done = scheduler.last_epoch + 1
            scheduler.total_steps = steps_in_time(self.trainer, done, self._planned)
        super().lr_scheduler_step(scheduler, metric)

    @property
    def datamodule(self) -> Any:
        return getattr(self.trainer, "datamodule", None)

    def class_names(self, count: int) -> list[str]:
        """Return the datamodule's names for `count` classes, or else their numbers."""
        names = list(getattr(self.datamodule, "class_names", []))[:count]
        return names + [str(index) for index in range(len(names), count)]

    def log_epoch_means(self, values: dict[str, Tensor], batch_size: int) -> None:
        """Log means over the samples of an epoch, on all ranks."""
        self.log_dict(values, on_step=False, on_epoch=True, sync_dist=True, batch_size=batch_size)

    def log_progress(self, values: dict[str, Tensor]) -> None:
        """Log a step's values, and show them in the progress bar."""
        # Lightning reads such values off the device at each step, even when there is no bar.
        self.log_dict(values, prog_bar=self.trainer.progress_bar_callback is not None)

    def log_step(self, loss: Tensor) -> None:
        self.log_progress({"batch_loss": loss})
        # Lightning would copy a plain number to the device, and wait for that.
        rate = self.trainer.optimizers[0].param_groups[0]["lr"]
        self.log("lr", torch.as_tensor(rate, dtype=torch.float32))
