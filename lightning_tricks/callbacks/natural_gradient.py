"""The Kronecker-factored natural gradient for any module."""

from contextlib import ExitStack
from typing import Any

import torch
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.utilities import rank_zero_info
from torch import Tensor
from torch.optim import Optimizer

from lightning_tricks.callbacks.base import Stateful, refuse_flat_weights
from lightning_tricks.callbacks.before_step import BeforeStep, parameters_of
from lightning_tricks.core import shards
from lightning_tricks.core.names import Patterns, select_modules
from lightning_tricks.optim import kronecker

MAX_FACTOR = 5000


class NaturalGradient(BeforeStep, Stateful):
    """Multiply each layer's gradient by the inverses of two factors of its Fisher matrix (K-FAC).

    The factors are running second moments of the layer's inputs and of the gradients at its
    outputs. Each layer's gradient keeps its norm, so use it with SGD and its usual rate.
    Other layers than `nn.Linear` and dense `nn.Conv2d` are listed at the start and left alone.

    Args:
        damping: Added to each factor, as a share of its mean eigenvalue.
        decay: Share of the running factors that an update keeps.
        every: Optimizer steps between two updates of the factors and their inverses.
        exclude: Patterns for submodules to leave alone.
    """

    def __init__(
        self, damping: float = 0.1, decay: float = 0.7, every: int = 10, exclude: Patterns = ()
    ) -> None:
        if not (damping > 0 and 0 <= decay < 1 and every > 0):
            raise ValueError("damping and every must be positive, and decay in [0, 1)")
        self.damping = damping
        self.decay = decay
        self.every = every
        self.exclude = exclude
        self.steps: dict[str, int] = {}
        self.factors: dict[str, list[Tensor]] = {}
        self._hooks = ExitStack()

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        if stage == "fit":
            refuse_flat_weights(trainer, "NaturalGradient")
            if trainer.global_step == 0:
                self.steps = {}
                self.factors = {}

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        skipped = {m for part in select_modules(pl_module, self.exclude) for m in part.modules()}
        self.layers: dict[str, Any] = {}
        self.left_alone: list[str] = []
        for name, layer in pl_module.named_modules():
            weight = dict(layer.named_parameters(recurse=False)).get("weight")
            fits = (
                weight is not None and max(len(weight), weight.numel() // len(weight)) <= MAX_FACTOR
            )
            if fits and kronecker.is_factorable(layer) and layer not in skipped:
                self.layers[name] = layer
            elif any(parameter.ndim > 1 for parameter in layer.parameters(recurse=False)):
                self.left_alone.append(name)
        if not self.layers:
            raise ValueError("NaturalGradient found no nn.Linear or dense nn.Conv2d to cover.")
        if self.left_alone:
            rank_zero_info(f"NaturalGradient leaves these alone: {', '.join(self.left_alone)}")
        self._moments: dict[str, list[Tensor]] = {}
        self._inverses: dict[str, list[Tensor]] = {}

    def on_train_batch_start(self, *args: Any) -> None:
        super().on_train_batch_start(*args)
        self._hooks.close()
        for name, layer in self.layers.items():
            if self.steps.get(name, 0) % self.every == 0:
                self._hooks.enter_context(layer.register_forward_hook(self._watcher(name)))

    def on_train_batch_end(self, *args: Any) -> None:
        super().on_train_batch_end(*args)
        self._hooks.close()

    def on_exception(self, *args: Any) -> None:
        super().on_exception(*args)
        self._hooks.close()

    def _watcher(self, name: str) -> Any:
        def record(inputs: Tensor, gradient: Tensor) -> None:
            layer = self.layers[name]
            with torch.autocast(gradient.device.type, enabled=False):
                rows = (
                    kronecker.input_rows(layer, inputs.float()),
                    kronecker.output_rows(layer, gradient.float()),
                )
                moments = list(map(kronecker.second_moment, rows))
            earlier: list[Any] = self._moments.get(name, [0, 0])
            self._moments[name] = [new + old for new, old in zip(moments, earlier, strict=True)]

        def watch(layer: Any, args: Any, output: Tensor) -> None:
            units = output.shape[1 if layer.weight.ndim == 4 else -1]
            if output.requires_grad and layer.weight.requires_grad and units == len(layer.weight):
                output.register_hook(lambda gradient: record(args[0].detach(), gradient.detach()))

        return watch

    def change_gradients(
        self, trainer: Trainer, pl_module: LightningModule, optimizer: Optimizer
    ) -> None:
        stepped = set(parameters_of(optimizer))
        for name, layer in self.layers.items():
            if layer.weight in stepped and layer.weight.grad is not None:
                with torch.autocast(layer.weight.device.type, enabled=False):
                    self._update_factors(trainer, name)
                    self._precondition(name, layer)
                self.steps[name] = self.steps.get(name, 0) + 1

    def _update_factors(self, trainer: Trainer, name: str) -> None:
        moments = [trainer.strategy.reduce(moment) for moment in self._moments.pop(name, [])]
        # At a mean eigenvalue of 1, neither a loss's reduction nor a scaler's factor matters.
        moments = [moment / moment.diagonal().mean() for moment in moments]
        if moments and all(moment.isfinite().all() for moment in moments):
            pairs = zip(moments, self.factors.get(name, moments), strict=True)
            self.factors[name] = [new.lerp(old.to(new), self.decay) for new, old in pairs]
            self._inverses.pop(name, None)

    def _precondition(self, name: str, layer: Any) -> None:
        if name not in self.factors:
            return
        if name not in self._inverses:
            factors = (factor.to(layer.weight.device) for factor in self.factors[name])
            self._inverses[name] = [kronecker.damped_inverse(f, self.damping) for f in factors]
        parameters = [p for p in (layer.weight, layer.bias) if p is not None]
        gradients = [
            shards.whole(torch.zeros_like(p) if p.grad is None else p.grad) for p in parameters
        ]
        blocks = [gradient.float().reshape(len(gradient), -1) for gradient in gradients]
        natural = kronecker.natural_gradient(torch.cat(blocks, 1), *self._inverses[name])
        for p, block in zip(
            parameters, natural.split([b.shape[1] for b in blocks], 1), strict=True
        ):
            if p.grad is not None:
                shards.local(p.grad).copy_(shards.to_local(block.reshape(p.shape), p))

    def saved_state(self) -> dict[str, Any]:
        return {"steps": self.steps, "factors": self.factors}

    def restore_state(self, state: dict[str, Any]) -> None:
        self.steps = state["steps"]
        self.factors = state["factors"]
        self._inverses = {}
