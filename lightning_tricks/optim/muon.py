"""Muon for convolutional networks."""

import inspect
from collections.abc import Callable, Iterable
from typing import Any

import torch
from timm.optim import Muon
from timm.optim.muon import _COEFFICIENTS, resolve_ns_coefficients, zeropower_via_newtonschulz
from torch import Tensor

from lightning_tricks.core.hardware import fastest_dtype


class ConvMuon(Muon):
    """timm's Muon on convolution filters alone, with its AdamW fallback for all else.

    timm would also orthogonalise the updates of linear layers, which suits neither a classifier
    nor a gate.

    Args:
        params: Parameters or parameter groups.
        lr: Muon's learning rate.
        weight_decay: Decoupled weight decay.
        momentum: Nesterov momentum.
        adamw_lr_factor: AdamW's learning rate as a multiple of `lr`.
        ns_steps: Newton-Schulz steps of the orthogonalisation.
        filter_norm: Before each step, scale each layer's filters to this root-mean-square norm,
            in place of decaying them. Then `lr` alone sets how fast they turn. Try 1, and only
            where BatchNorm or weight standardisation makes their scale irrelevant.
    """

    def __init__(
        self,
        params: Iterable[Any],
        lr: float = 0.06,
        weight_decay: float = 0.02,
        momentum: float = 0.85,
        adamw_lr_factor: float = 0.04,
        ns_steps: int = 3,
        filter_norm: float | None = None,
    ) -> None:
        if filter_norm is not None and filter_norm <= 0:
            raise ValueError(f"filter_norm must be positive, not {filter_norm}")
        given = list(params)
        groups = given if given and isinstance(given[0], dict) else [{"params": given}]
        groups = [group | {"params": list(group["params"])} for group in groups]
        super().__init__(
            [
                group | {"params": parameters, "use_fallback": not filters}
                for group in groups
                for filters in (True, False)
                if (parameters := [p for p in group["params"] if (p.ndim > 2) == filters])
            ],
            lr=lr,
            weight_decay=weight_decay,
            momentum=momentum,
            nesterov=True,
            ns_steps=ns_steps,
            adjust_lr_fn="original",
            fallback_lr_scale=adamw_lr_factor,
        )
        self.defaults["filter_norm"] = filter_norm
        for group in self.param_groups:
            group.setdefault("filter_norm", filter_norm)

    @torch.no_grad()
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        with torch.enable_grad():
            loss = closure() if closure else None
        groups = self.param_groups
        for group in groups:
            if not group["use_fallback"]:
                self._step_filters(group)
        self.param_groups = [group for group in groups if group["use_fallback"]]
        try:
            # torch's wrapper would call the step's hooks a second time.
            inspect.unwrap(Muon.step)(self)
        finally:
            self.param_groups = groups
        return loss

    def _step_filters(self, group: dict[str, Any]) -> None:
        for weight in group["params"]:
            if weight.grad is None:
                continue
            state = self.state[weight]
            if "momentum_buffer" not in state:
                state["momentum_buffer"] = torch.zeros_like(weight)
            momentum = state["momentum_buffer"].lerp_(weight.grad, 1 - group["momentum"])
            update = weight.grad.lerp(momentum, group["momentum"]).flatten(1)
            scale = max(1, update.shape[0] / update.shape[1]) ** 0.5
            # The groups of an older checkpoint lack this key.
            if norm := group.get("filter_norm"):
                weight.mul_(norm * len(weight) ** 0.5 / weight.norm().clamp_min(1e-12))
            else:
                weight.mul_(1 - group["lr"] * group["weight_decay"])
            weight.add_(
                _orthogonal(update, group).reshape(weight.shape), alpha=-group["lr"] * scale
            )


def _orthogonal(update: Tensor, group: dict[str, Any]) -> Tensor:
    # timm's step always takes bf16, which is some twenty times slower on a CPU that emulates it.
    is_emulated = update.is_cpu and fastest_dtype(update.device) != torch.bfloat16
    return zeropower_via_newtonschulz(
        update,
        group["ns_steps"],
        resolve_ns_coefficients(group["ns_coefficients"], _COEFFICIENTS),
        eps=group["eps"],
        safety_factor=group["safety_factor"],
        dtype=torch.float32 if is_emulated else torch.bfloat16,
    )
