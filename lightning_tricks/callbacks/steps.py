"""Counting steps: training batches on which at least one optimizer stepped."""

from typing import Any

from lightning.pytorch import LightningModule, Trainer
from torch.optim import Optimizer
from torch.utils.hooks import RemovableHandle

from lightning_tricks.callbacks.base import Callback, Stateful


class StepWatcher(Callback):
    """Knows in `stepped` whether the current batch has changed any weights."""

    stepped = False
    _step_hooks: tuple[RemovableHandle, ...] = ()

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        super().on_train_start(trainer, pl_module)
        self._remove_step_hooks()
        # Lightning's hook also fires for steps that a scaler skips, and never for a bare optimizer.
        self._step_hooks = tuple(
            o.register_step_post_hook(self._note_step) for o in trainer.optimizers
        )

    def teardown(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        super().teardown(trainer, pl_module, stage)
        self._remove_step_hooks()

    def _remove_step_hooks(self) -> None:
        for hook in self._step_hooks:
            hook.remove()
        self._step_hooks = ()

    def _note_step(self, optimizer: Optimizer, *_: Any) -> None:
        # A fused optimizer is called even after an overflow, and told about it in `found_inf`.
        if not self.stepped and not getattr(optimizer, "found_inf", False):
            parameters = (p for group in optimizer.param_groups for p in group["params"])
            self.stepped = any(parameter.grad is not None for parameter in parameters)

    def on_train_batch_start(self, *_: Any) -> None:
        self.stepped = False


class Periodic(StepWatcher, Stateful):
    """Calls `act` after every so many steps."""

    def __init__(self, every_n_steps: int) -> None:
        if every_n_steps < 1:
            raise ValueError(f"every_n_steps must be positive, not {every_n_steps}")
        self.every_n_steps, self.steps = every_n_steps, 0

    def act(self, trainer: Trainer, pl_module: LightningModule) -> None:
        raise NotImplementedError

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        if stage == "fit" and trainer.global_step == 0:
            self.steps = 0

    def on_train_batch_end(self, trainer: Trainer, pl_module: LightningModule, *_: Any) -> None:
        self.steps += self.stepped
        if self.stepped and self.steps % self.every_n_steps == 0:
            self.act(trainer, pl_module)

    def saved_state(self) -> dict[str, Any]:
        return {"steps": self.steps}

    def restore_state(self, state: dict[str, Any]) -> None:
        self.steps = state["steps"]
