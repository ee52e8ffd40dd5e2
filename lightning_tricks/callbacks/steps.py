"""Counting steps: training batches on which at least one optimizer stepped."""

from contextlib import suppress
from typing import Any

from lightning.pytorch import LightningModule, Trainer
from torch.optim import Optimizer
from torch.utils.hooks import RemovableHandle

from lightning_tricks.callbacks.base import Callback, Stateful
from lightning_tricks.core.namespaces import has_class


def with_inner(optimizer: Optimizer) -> list[Optimizer]:
    """Return an optimizer and those that it wraps, as SAM and Lookahead do."""
    found = [optimizer]
    for outer in found:
        found += [inner for inner in _optimizers_of(outer) if inner not in found]
    return found


def _optimizers_of(owner: object) -> list[Optimizer]:
    held = (value if isinstance(value, list | tuple) else [value] for value in vars(owner).values())
    return list(
        dict.fromkeys(item for items in held for item in items if isinstance(item, Optimizer))
    )


def all_optimizers(trainer: Trainer) -> list[Optimizer]:
    """Return the Trainer's optimizers, the module's own, and those that they wrap."""
    outermost = [*trainer.optimizers, *_optimizers_of(trainer.lightning_module)]
    found = dict.fromkeys(inner for optimizer in outermost for inner in with_inner(optimizer))
    return [optimizer for optimizer in found if not has_class(optimizer, "LightningOptimizer")]


class StepWatcher(Callback):
    """Knows whether weights were changed by the current batch, and by any of this fit."""

    stepped = False
    has_stepped = False
    _step_hooks: tuple[RemovableHandle, ...] = ()

    def before_step(self) -> None:
        """Act before an optimizer changes the weights. One step may call this several times."""

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        super().on_train_start(trainer, pl_module)
        self._remove_step_hooks()
        self.has_stepped = False
        # Lightning's hook also fires for steps that a scaler skips, and never for a bare optimizer.
        for optimizer in all_optimizers(trainer):
            # A wrapper that skips `Optimizer.__init__` takes no hooks, but what it wraps does.
            with suppress(AttributeError):
                self._step_hooks += (
                    optimizer.register_step_pre_hook(self._note_pending_step),
                    optimizer.register_step_post_hook(self._note_step),
                )

    def on_before_optimizer_step(
        self, trainer: Trainer, pl_module: LightningModule, optimizer: Optimizer
    ) -> None:
        # In automatic optimization, the optimizer's own hook came before `training_step`.
        self.before_step()

    def teardown(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        super().teardown(trainer, pl_module, stage)
        self._remove_step_hooks()

    def _remove_step_hooks(self) -> None:
        for hook in self._step_hooks:
            hook.remove()
        self._step_hooks = ()

    def _note_pending_step(self, *_: Any) -> None:
        self.before_step()

    def _note_step(self, optimizer: Optimizer, *_: Any) -> None:
        # A fused optimizer is called even after an overflow, and told about it in `found_inf`.
        if not self.stepped and not getattr(optimizer, "found_inf", False):
            parameters = (p for group in optimizer.param_groups for p in group["params"])
            self.stepped = any(parameter.grad is not None for parameter in parameters)
            self.has_stepped |= self.stepped

    def on_train_batch_start(self, *_: Any) -> None:
        self.stepped = False


class Periodic(StepWatcher, Stateful):
    """Calls `act` after every so many steps."""

    def __init__(self, every_n_steps: int) -> None:
        if every_n_steps < 1:
            raise ValueError(f"every_n_steps must be positive, not {every_n_steps}")
        self.every_n_steps = every_n_steps
        self.steps = 0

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
