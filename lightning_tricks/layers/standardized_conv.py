"""Scaled weight standardisation (Brock, De and Smith, arXiv 2101.08692)."""

from typing import Any

import torch
from torch import Tensor, nn

from lightning_tricks.layers.convolution import convolve_as_product, prefers_product

# The authors' floor under fan-in times variance.
MIN_SQUARED_NORM = 1e-4


def is_channels_last(weight: Tensor) -> bool:
    return weight.ndim == 4 and not weight.is_contiguous() and weight.stride(1) == 1


def standardize_weight(weight: Tensor, gain: Tensor) -> Tensor:
    """Return gain · (W − mean) / sqrt(max(N · var, 1e-4)) for each filter of fan-in N."""
    # A filter's statistics ignore its order, so flatten it in memory order and avoid a copy.
    if is_channels_last(weight):
        return standardize_weight(weight.permute(0, 2, 3, 1).contiguous(), gain).permute(0, 3, 1, 2)

    filters = weight.flatten(1)
    count, fan_in = filters.shape
    # On the CPU one fused kernel is ten times faster than var_mean. It has no floor, and
    # checking that none is needed would stall a GPU or break a trace.
    if weight.is_cpu and not (torch.compiler.is_compiling() or torch.jit.is_tracing()):
        fused, _, inverse_std = torch.native_group_norm(
            filters.contiguous()[None], gain / fan_in**0.5, None, 1, count, fan_in, count, 0.0
        )
        if inverse_std.max().item() ** 2 * MIN_SQUARED_NORM <= fan_in:
            return fused.view(weight.shape)

    variance, mean = torch.var_mean(filters, dim=1, correction=0, keepdim=True)
    scale = gain[:, None] * (variance * fan_in).clamp(min=MIN_SQUARED_NORM).rsqrt()
    return ((filters - mean) * scale).view(weight.shape)


class StandardizedConv2d(nn.Conv2d):
    """A convolution whose filters have zero mean and a learned norm, `gain`, that starts at 1.

    It takes the arguments of `nn.Conv2d`. `input_gain` is a constant factor on the input, which
    is applied to the filters because they are much smaller.
    """

    def __init__(self, *args: Any, input_gain: float = 1.0, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.input_gain = input_gain
        self.gain = nn.Parameter(self.weight.new_ones(self.out_channels))

    def reset_parameters(self) -> None:
        init_fan_in(self)

    def standardized_weight(self) -> Tensor:
        """Return the weight with which a plain convolution gives the same output."""
        return standardize_weight(self.weight, self.gain * self.input_gain)

    def forward(self, input: Tensor) -> Tensor:
        weight = self.standardized_weight()
        if prefers_product(self, input):
            return convolve_as_product(self, input, weight)
        return self._conv_forward(input, weight, self.bias)

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, input_gain={self.input_gain:.4g}"


def init_fan_in(layer: nn.Conv2d | nn.Linear, gain: float = 1.0) -> None:
    """Draw the weight from N(0, gain² / fan-in) and zero the bias."""
    nn.init.normal_(layer.weight, std=gain / layer.weight[0].numel() ** 0.5)
    if layer.bias is not None:
        nn.init.zeros_(layer.bias)
