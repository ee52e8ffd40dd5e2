"""Gradient clipping for any optimizer, precision and kind of optimization."""

import math
from collections.abc import Sequence
from typing import Any, Literal

import torch
from lightning.pytorch import LightningModule, Trainer
from torch import Tensor, nn
from torch.optim import Optimizer

from lightning_tricks.callbacks.base import Stateful, pending_scaler, refuse_flat_weights
from lightning_tricks.callbacks.before_step import HeadAware, parameters_of
from lightning_tricks.core.head import is_linear
from lightning_tricks.core.names import Patterns, match_names
from lightning_tricks.optim import clipping

Mode = Literal["norm", "value", "per_parameter", "adaptive"]
MODES = {
    "norm": clipping.clip_by_norm_,
    "value": clipping.clip_by_value_,
    "per_parameter": clipping.clip_per_parameter_,
    "adaptive": clipping.clip_adaptively_,
}


class GradientClipping(HeadAware, Stateful):
    """Clip gradients before each optimizer step, and skip a step whose gradient is not finite.

    Logs `grad/norm` (before clipping), `grad/clipped` (the share of steps, elements, parameters
    or units, by mode) and `grad/skipped` (steps so far). With several optimizers they are under
    `grad_0/`, `grad_1/` and so on.

    Args:
        threshold: The limit, or one for each optimizer, where None only guards against
            non-finite gradients. Start from 1.0 for `norm`, or from the typical `grad/norm` of a
            healthy run. The paper's adaptive threshold is 0.01; small batches allow up to 0.16.
        mode: Limit the joint `norm`, each `value`, the norm `per_parameter`, or (`adaptive`) the
            norm of each filter's or row's gradient relative to the norm of its weights.
        exclude: Patterns for the names of parameters or modules that are not clipped.
        clip_head: In adaptive mode, also clip the weight of a linear head. The paper does not.
        patience: Stop with an error after so many skipped steps in a row.
    """

    def __init__(
        self,
        threshold: float | Sequence[float | None],
        mode: Mode = "norm",
        exclude: Patterns = (),
        clip_head: bool = False,
        patience: int = 25,
    ) -> None:
        if mode not in MODES:
            raise ValueError(f"mode must be one of {', '.join(MODES)}, not {mode!r}")
        given = threshold if isinstance(threshold, Sequence) else [threshold]
        if not all(value is None or value > 0 for value in given) or patience < 1:
            raise ValueError(f"threshold and patience must be positive: {threshold}, {patience}")
        self.threshold = threshold
        self.mode = mode
        self.exclude = exclude
        self.clip_head = clip_head
        self.patience = patience
        #: Skipped steps, in all and in a row, by the index of their optimizer.
        self.skipped: dict[int, int] = {}
        self._streaks: dict[int, int] = {}

    @property
    def state_key(self) -> str:
        return f"GradientClipping(mode={self.mode}, exclude={self.exclude or None})"

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        if stage == "fit":
            refuse_flat_weights(trainer, "GradientClipping")
            self._streaks = {}
            if trainer.global_step == 0:
                self.skipped = {}

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        super().on_fit_start(trainer, pl_module)
        count = len(trainer.optimizers)
        self._thresholds = (
            self.threshold if isinstance(self.threshold, Sequence) else [self.threshold] * count
        )
        if len(self._thresholds) != count:
            raise ValueError(f"Got {len(self._thresholds)} thresholds for {count} optimizer(s).")

        named = {name: [p] for name, p in pl_module.named_parameters(remove_duplicate=False)}
        named |= {name: list(m.parameters()) for name, m in pl_module.named_modules() if name}
        matches = match_names(named, self.exclude, "parameter or module")
        self._excluded = {parameter for name in matches for parameter in named[name]}

    def needs_head(self) -> bool:
        return self.mode == "adaptive" and not self.clip_head

    def found_head(
        self, pl_module: LightningModule, optimizer: Optimizer, layers: list[nn.Module]
    ) -> None:
        linear = [layer for layer in layers if is_linear(layer)]
        self._excluded |= {p for layer in linear for p in layer.parameters() if p.ndim > 1}

    def change_gradients(
        self, trainer: Trainer, pl_module: LightningModule, optimizer: Optimizer
    ) -> None:
        index = trainer.optimizers.index(optimizer)
        parameters = [p for p in parameters_of(optimizer) if p.grad is not None]
        if not parameters:
            return
        scaler = pending_scaler(trainer, optimizer)
        scale = scaler.get_scale() if scaler else 1.0

        norm, share = self._clip(self._thresholds[index], parameters, scale)
        prefix = "grad" if len(self._thresholds) == 1 else f"grad_{index}"
        if math.isfinite(norm):
            self._streaks[index] = 0
            logged = {"norm": norm / scale, "clipped": share}
        else:
            self._skip(index, optimizer, parameters, scaler)
            logged = {}
        for name, value in (logged | {"skipped": float(self.skipped.get(index, 0))}).items():
            # Lightning would copy a plain number to the device, and wait for that.
            on_host = torch.tensor(value, dtype=torch.float32)
            pl_module.log(f"{prefix}/{name}", on_host, on_step=True, on_epoch=False, batch_size=1)

    def _clip(
        self, threshold: float | None, parameters: list[Tensor], scale: float
    ) -> tuple[float, float]:
        clipped = [] if threshold is None else [p for p in parameters if p not in self._excluded]
        spared = parameters if threshold is None else [p for p in parameters if p in self._excluded]
        norms = [clipping.gradient_norms(spared).norm()] if spared else []
        share = None
        if clipped and threshold is not None:
            norm, share = MODES[self.mode](clipped, threshold * scale)
            norms.append(norm)
        norm = torch.stack(norms).norm()
        # The only wait for the device in a step.
        both = torch.stack([norm, torch.zeros_like(norm) if share is None else share]).tolist()
        return both[0], both[1]

    def _skip(
        self, index: int, optimizer: Optimizer, parameters: list[Tensor], scaler: Any
    ) -> None:
        if scaler:
            # Clamping may have hidden the overflow, which the scaler must see to lower its scale.
            parameters[0].grad.fill_(math.nan)  # type: ignore[union-attr]
            scaler.unscale_(optimizer)
        # Optimizers pass over parameters without a gradient, momentum and decay included.
        for parameter in parameters:
            parameter.grad = None
        self.skipped[index] = self.skipped.get(index, 0) + 1
        self._streaks[index] = self._streaks.get(index, 0) + 1
        if self._streaks[index] >= self.patience:
            raise FloatingPointError(
                f"The gradient was not finite in {self.patience} steps in a row, which were all "
                "skipped. Look for NaN in the data or the loss, or lower the learning rate."
            )

    def saved_state(self) -> dict[str, Any]:
        return {"skipped": dict(self.skipped)}

    def restore_state(self, state: dict[str, Any]) -> None:
        self.skipped = dict(state["skipped"])
