"""Stopping a run whose weights are no longer numbers."""

from typing import Any

from lightning.pytorch import LightningModule, Trainer

from lightning_tricks.callbacks.checkpoint_editing import CheckpointEditor
from lightning_tricks.core.finite import finite_names, first_non_finite

CHECK_EVERY_N_BATCHES = 50


class FiniteWeights(CheckpointEditor):
    """Raise `FloatingPointError` before weights with a NaN or an infinity are saved or scored.

    It also looks every 50 batches, so that a lost run does not go on for hours. Our tasks and
    commands add it by themselves.
    """

    def __init__(self) -> None:
        self._must_be_finite: set[str] = set()

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        self._must_be_finite = finite_names(pl_module)

    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        if (batch_idx + 1) % CHECK_EVERY_N_BATCHES == 0:
            self.check(trainer, pl_module)

    def edit_checkpoint(self, trainer: Trainer, checkpoint: dict[str, Any]) -> None:
        self.check(trainer, trainer.lightning_module)

    def check(self, trainer: Trainer, pl_module: LightningModule) -> None:
        name = first_non_finite(pl_module, self._must_be_finite)
        if not trainer.strategy.reduce_boolean_decision(name is not None, all=False):
            return
        name = name or "a weight of another process"
        if trainer.state.fn != "fit":
            raise FloatingPointError(f"These weights get no score, because {name} is not finite.")
        raise FloatingPointError(
            f"Training diverged: by step {trainer.global_step}, {name} is not finite. The "
            "checkpoints are from before that. Look for NaN in the data, lower the learning rate, "
            "or add GradientClipping, which skips a step whose gradient is not finite."
        )

    on_validation_start = on_test_start = on_predict_start = on_train_epoch_end = check
