"""Acting on the gradients before each optimizer step, however the module takes that step."""

from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

import torch
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.utilities import rank_zero_info
from torch import Tensor, nn
from torch.optim import Optimizer

from lightning_tricks.callbacks.base import Callback
from lightning_tricks.callbacks.steps import with_inner
from lightning_tricks.core import shards
from lightning_tricks.core.head import RunOrder, is_tied
from lightning_tricks.core.names import plain_name


def parameters_of(optimizer: Optimizer) -> list[Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


class BeforeStep(Callback):
    """Calls `change_gradients` once for each gradient that an optimizer is about to use.

    Lightning's `on_before_optimizer_step` misses a step that goes past its wrapper, so torch's
    own hooks watch the optimizers too. Subclasses call `super()` in the hooks that they override.
    """

    _watch: "_StepWatch | None" = None
    _has_seen_a_step = False
    #: A parameter and its earlier values, to notice an update that no hook announces.
    _witness: tuple[Tensor, Tensor] | None = None

    def change_gradients(
        self, trainer: Trainer, pl_module: LightningModule, optimizer: Optimizer
    ) -> None:
        """Change the gradients of one of `trainer.optimizers`. Autograd is off."""
        raise NotImplementedError

    @torch.no_grad()
    def on_before_optimizer_step(
        self, trainer: Trainer, pl_module: LightningModule, optimizer: Optimizer
    ) -> None:
        self._has_seen_a_step = True
        if self._watch:
            self._watch.note_prepared(optimizer)
        self.change_gradients(trainer, pl_module, optimizer)

    def _before_bare_step(self, trainer: Trainer, optimizer: Optimizer) -> None:
        if getattr(trainer.precision_plugin, "scaler", None) is not None:
            raise ValueError(
                f"{type(self).__name__} cannot tell whether the gradients are still scaled when "
                f"{type(optimizer).__name__} is stepped past Lightning's wrapper. Call "
                "self.optimizers().step(), or use precision='bf16-mixed', which needs no scaler."
            )
        self.on_before_optimizer_step(trainer, trainer.lightning_module, optimizer)

    def on_train_batch_start(
        self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int
    ) -> None:
        super().on_train_batch_start(trainer, pl_module, batch, batch_idx)
        self._stop_watching()
        self._watch = _StepWatch(trainer.optimizers, partial(self._before_bare_step, trainer))

    def on_after_backward(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._has_seen_a_step or self._witness:
            return
        learning = [p for p in pl_module.parameters() if p.grad is not None]
        if learning:
            self._witness = learning[-1], shards.local(learning[-1]).clone()

    def on_train_batch_end(self, trainer: Trainer, pl_module: LightningModule, *args: Any) -> None:
        super().on_train_batch_end(trainer, pl_module, *args)
        witness = self._witness
        self._stop_watching()
        if self._has_seen_a_step or witness is None:
            return
        parameter, earlier = witness
        if not shards.local(parameter).equal(earlier):
            raise ValueError(
                f"{type(self).__name__} had no chance to act: the weights changed without a call "
                "of any optimizer's step(). Make the update in step(), or remove the callback."
            )

    def on_exception(
        self, trainer: Trainer, pl_module: LightningModule, exception: BaseException
    ) -> None:
        self._stop_watching()

    def teardown(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        self._stop_watching()
        self._has_seen_a_step = False

    def _stop_watching(self) -> None:
        if self._watch:
            self._watch.close()
        self._watch = None
        self._witness = None


class _StepWatch:
    """Calls `prepare` before each step whose gradient has not been prepared yet."""

    def __init__(self, optimizers: list[Optimizer], prepare: Callable[[Optimizer], None]) -> None:
        self._prepare = prepare
        #: For an optimizer with a prepared gradient, which of it and its inner ones have used that.
        self._users: dict[Optimizer, set[Optimizer]] = {}
        self._hooks = []
        for optimizer in optimizers:
            for stepper in with_inner(optimizer):
                # Some wrappers never call `Optimizer.__init__`, and have no place for hooks.
                with suppress(AttributeError):
                    hook = partial(self._on_step, optimizer)
                    self._hooks.append(stepper.register_step_pre_hook(hook))

    def note_prepared(self, optimizer: Optimizer) -> None:
        self._users[optimizer] = set()

    def _use_gradient(self, optimizer: Optimizer, stepper: Optimizer) -> None:
        if optimizer not in self._users or stepper in self._users[optimizer]:
            self._prepare(optimizer)
        self._users[optimizer].add(stepper)

    def _on_step(
        self, optimizer: Optimizer, stepper: Optimizer, args: Any, kwargs: dict[str, Any]
    ) -> tuple[Any, dict[str, Any]]:
        is_positional = len(args) > 1 and callable(args[1])
        closure = args[1] if is_positional else kwargs.get("closure")
        if closure is None:
            self._use_gradient(optimizer, stepper)
            return args, kwargs

        # The gradient does not exist until the optimizer has called its closure.
        def watched_closure(*closure_args: Any, **closure_kwargs: Any) -> Any:
            self._users.pop(optimizer, None)
            loss = closure(*closure_args, **closure_kwargs)
            self._use_gradient(optimizer, stepper)
            return loss

        if is_positional:
            return (args[0], watched_closure, *args[2:]), kwargs
        return args, kwargs | {"closure": watched_closure}

    def close(self) -> None:
        for hook in self._hooks:
            hook.remove()


class HeadAware(BeforeStep):
    """Finds each optimizer's head in the first batch that gives it a gradient, and names it.

    Subclasses implement `found_head`, which is called before that optimizer's first step.
    """

    _order: RunOrder | None = None

    def needs_head(self) -> bool:
        return True

    def found_head(
        self, pl_module: LightningModule, optimizer: Optimizer, layers: list[nn.Module]
    ) -> None:
        """Take note of the head's layers, of which there may be none."""
        raise NotImplementedError

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        #: Indices, since a resumed run or a strategy may still replace the optimizers.
        self._headless = list(range(len(trainer.optimizers))) if self.needs_head() else []

    def on_train_batch_start(
        self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int
    ) -> None:
        super().on_train_batch_start(trainer, pl_module, batch, batch_idx)
        if self._headless:
            self._order = RunOrder(pl_module)

    def on_before_backward(
        self, trainer: Trainer, pl_module: LightningModule, loss: Tensor
    ) -> None:
        if self._order:
            self._order.paused = True

    def on_after_backward(self, trainer: Trainer, pl_module: LightningModule) -> None:
        super().on_after_backward(trainer, pl_module)
        self._find_heads(trainer, pl_module)

    def on_before_optimizer_step(
        self, trainer: Trainer, pl_module: LightningModule, optimizer: Optimizer
    ) -> None:
        # A bare `loss.backward()` calls no hook.
        self._find_heads(trainer, pl_module)
        super().on_before_optimizer_step(trainer, pl_module, optimizer)

    def _find_heads(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._order is None:
            return
        self._order.paused = False
        for index in list(self._headless):
            optimizer = trainer.optimizers[index]
            parameters = parameters_of(optimizer)
            if any(parameter.grad is not None for parameter in parameters):
                self._headless.remove(index)
                layers = self._order.heads([p for p in parameters if p.requires_grad])
                self._announce(pl_module, layers)
                self.found_head(pl_module, optimizer, layers)

    def _announce(self, pl_module: LightningModule, layers: list[nn.Module]) -> None:
        names = []
        for name, layer in pl_module.named_modules():
            # A metric of torchmetrics says that it equals anything.
            if any(layer is head for head in layers):
                note = " (and what is tied to it)" if is_tied(layer, pl_module) else ""
                names.append(plain_name(name) + note)
        if names:
            rank_zero_info(f"{type(self).__name__} takes {', '.join(names)} for the head.")

    def _stop_watching(self) -> None:
        super()._stop_watching()
        if self._order:
            self._order.close()
        self._order = None
