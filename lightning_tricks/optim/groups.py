"""Setting up an optimizer: which parameters decay, and which kernels step them."""

from typing import Any

import torch
from torch import nn
from torch.optim import SGD, Adam, AdamW, Optimizer


def decay_groups(network: nn.Module) -> list[dict[str, Any]]:
    """Return parameter groups that keep weight decay off gains and biases.

    A network can exempt more by naming them in `no_weight_decay()`, as timm's do.
    """
    exempt_names = network.no_weight_decay() if hasattr(network, "no_weight_decay") else ()  # type: ignore[operator]
    decayed: list[nn.Parameter] = []
    exempt: list[nn.Parameter] = []
    for name, parameter in network.named_parameters():
        # Some gains are shaped (C, 1, 1, 1) to broadcast.
        is_gain_or_bias = parameter.ndim <= 1 or (
            parameter.numel() == max(parameter.shape) and "weight" not in name.rsplit(".")[-1]
        )
        (exempt if is_gain_or_bias or name in exempt_names else decayed).append(parameter)
    groups: list[dict[str, Any]] = [{"params": decayed}, {"params": exempt, "weight_decay": 0.0}]
    return [group for group in groups if group["params"]]


def marked(groups: list[dict[str, Any]], part: nn.Module, mark: str) -> list[dict[str, Any]]:
    """Split parameter groups into those outside a part and those inside, which `mark` tells."""
    inside = set(part.parameters())
    halves = []
    for is_inside in False, True:
        for group in groups:
            members = [weight for weight in group["params"] if (weight in inside) == is_inside]
            if members:
                halves.append(group | {"params": members, mark: is_inside})
    return halves


def use_fused_kernels(optimizer: Optimizer) -> None:
    """Switch torch's SGD, Adam and AdamW to their fused kernels, unless the caller chose.

    Unlike `fused=True`, this leaves unscaling to the gradient scaler, so that Lightning's own
    `gradient_clip_val` still accepts the optimizer.
    """
    if type(optimizer) not in (SGD, Adam, AdamW):
        return
    for group in optimizer.param_groups:
        undecided = group["fused"] is None and group["foreach"] is None
        # With dampening, a momentum of zero is not the same as none. See `_ready_for_fusing`.
        if (
            undecided
            and not group.get("dampening")
            and all(p.is_floating_point() and (p.is_cpu or p.is_cuda) for p in group["params"])
        ):
            group["fused"] = True
    if type(optimizer) is SGD:
        optimizer.register_step_pre_hook(_before_sgd_step)


def _before_sgd_step(optimizer: Optimizer, args: Any, kwargs: dict[str, Any]) -> Any:
    closure = args[1] if len(args) > 1 else kwargs.get("closure")
    if closure is None:
        _ready_for_fusing(optimizer)
        return None

    # In Lightning, the gradients do not exist until the optimizer has called its closure.
    def closure_then_ready() -> Any:
        loss = closure()
        _ready_for_fusing(optimizer)
        return loss

    return args[:1], kwargs | {"closure": closure_then_ready}


def _ready_for_fusing(optimizer: Optimizer) -> None:
    """Fused SGD needs dense gradients, and a momentum for a layer that joins late."""
    for group in optimizer.param_groups:
        if not group["fused"] or group["dampening"]:
            continue
        for parameter in group["params"]:
            if parameter.grad is None:
                continue
            if parameter.grad.is_sparse:
                group["fused"] = False
            elif group["momentum"] and optimizer.state[parameter].get("momentum_buffer") is None:
                optimizer.state[parameter]["momentum_buffer"] = torch.zeros_like(parameter)
