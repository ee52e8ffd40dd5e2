"""Standardising the filters of many convolutions at once, which spares a GPU most of its calls."""

from collections import defaultdict
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from lightning_tricks.core.preserve import shadowed
from lightning_tricks.core.transfers import sent
from lightning_tricks.layers.standardized_conv import (
    MIN_SQUARED_NORM,
    StandardizedConv2d,
    is_channels_last,
)


def _unit_rows(rows: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Return standardised rows, the factor that scaled each, and which lie above the floor."""
    floor = MIN_SQUARED_NORM / rows.shape[1]
    variance, mean = torch.var_mean(rows, dim=1, correction=0, keepdim=True)
    factor = variance.clamp(min=floor).rsqrt()
    return (rows - mean) * factor, factor, variance >= floor


class _ScaledRows(torch.autograd.Function):
    """gain · `_unit_rows`, whose backward pass takes a third of autograd's operations."""

    generate_vmap_rule = True

    @staticmethod
    def forward(rows: Tensor, gain: Tensor) -> tuple[Tensor, ...]:
        unit, factor, is_free = _unit_rows(rows)
        return unit * gain, unit, factor, is_free

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
        ctx.set_materialize_grads(False)
        ctx.mark_non_differentiable(*output[1:])
        ctx.save_for_backward(*inputs, *output[1:])

    @staticmethod
    def backward(ctx: Any, gradient: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
        rows, gain, unit, factor, is_free = ctx.saved_tensors
        # A second derivative needs them as functions of the rows.
        if torch.is_grad_enabled():
            unit, factor, is_free = _unit_rows(rows)
        along = (gradient * unit).sum(1, keepdim=True)
        centred = gradient - gradient.mean(1, keepdim=True)
        across = torch.addcmul(centred, unit, along * is_free, value=-1 / rows.shape[1])
        return across * (gain * factor), along


class _Group:
    """Convolutions of one fan-in, whose weights are made when the first of them runs.

    Their gradients are then ready as soon as that one's is, so DDP can start to send them.
    """

    def __init__(self, convs: list[StandardizedConv2d], constants: Tensor) -> None:
        self.convs = convs
        self.constants = constants
        self._rows: dict[nn.Module, Tensor] = {}

    def convolve(self, conv: StandardizedConv2d, input: Tensor) -> Tensor:
        if not self._rows:
            # Autocast would convert each layer's weight with a call of its own.
            rows = self._standardized().to(input.dtype)
            parts = rows.split([member.out_channels for member in self.convs])
            self._rows = dict(zip(self.convs, parts, strict=True))
        weight = self._rows[conv].view(_in_memory_order(conv.weight).shape)
        if is_channels_last(conv.weight):
            weight = weight.permute(0, 3, 1, 2)
        return conv._conv_forward(input, weight, conv.bias)

    def _standardized(self) -> Tensor:
        rows = torch.cat([_in_memory_order(conv.weight).flatten(1) for conv in self.convs])
        gain = torch.cat([conv.gain for conv in self.convs]) * self.constants
        return _ScaledRows.apply(rows, gain[:, None])[0]


def _in_memory_order(weight: Tensor) -> Tensor:
    return weight.permute(0, 2, 3, 1) if is_channels_last(weight) else weight


def _constants(convs: list[StandardizedConv2d]) -> Tensor:
    """Return, on the host, what multiplies each filter of unit variance beside its gain."""
    parts = []
    for conv in convs:
        value = conv.input_gain / conv.weight.shape[1:].numel() ** 0.5
        parts.append(torch.full(conv.gain.shape, value, dtype=conv.gain.dtype, device="cpu"))
    return torch.cat(parts)


def _plain_convolutions(module: nn.Module) -> Iterator[StandardizedConv2d]:
    """Yield those that no wrapper or hook shards, prunes or runs again in the backward pass."""
    for child in module.children():
        if child._forward_pre_hooks or "forward" in vars(child):
            continue
        if type(child) is StandardizedConv2d:
            if type(child.weight) is nn.Parameter:
                yield child
        elif type(child) is nn.Sequential or type(child).__module__.startswith(__package__):
            yield from _plain_convolutions(child)


def _groups(network: nn.Module, device: torch.device) -> list[_Group]:
    alike = defaultdict(list)
    for conv in dict.fromkeys(_plain_convolutions(network)):
        if conv.weight.device == device:
            learns = conv.weight.requires_grad, conv.gain.requires_grad
            alike[conv.weight.shape[1:].numel(), learns].append(conv)
    if not alike:
        return []
    parts = [_constants(convs) for convs in alike.values()]
    constants = sent(torch.cat(parts), device).split([len(part) for part in parts])
    return list(map(_Group, alike.values(), constants))


@contextmanager
def standardized_jointly(network: nn.Module, device: torch.device) -> Iterator[None]:
    """Within one forward pass, let convolutions of equal fan-in share their standardisation."""
    with ExitStack() as undo:
        for group in _groups(network, device):
            for conv in group.convs:
                undo.enter_context(shadowed(conv, forward=partial(group.convolve, conv)))
        yield
