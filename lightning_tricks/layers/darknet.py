"""Darknet's layers, where they differ from torch's."""

from collections.abc import Callable
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from lightning_tricks.core.pooling import poolable

ACTIVATIONS: dict[str, Callable[[], nn.Module]] = {
    "linear": nn.Identity,
    "leaky": partial(nn.LeakyReLU, 0.1, inplace=True),
    "relie": partial(nn.LeakyReLU, 0.01, inplace=True),
    "relu": partial(nn.ReLU, inplace=True),
    "relu6": nn.ReLU6,
    "elu": nn.ELU,
    "logistic": nn.Sigmoid,
    "tanh": nn.Tanh,
    "swish": nn.SiLU,
    "mish": nn.Mish,
}


class ConvBlock(nn.Module):
    """A convolution, BatchNorm if there is any, and an activation."""

    def __init__(self, conv: nn.Conv2d, norm: nn.BatchNorm2d | None, activation: nn.Module) -> None:
        super().__init__()
        self.conv, self.norm, self.activation = conv, norm, activation

    def forward(self, features: Tensor) -> Tensor:
        features = self.conv(features)
        return self.activation(features if self.norm is None else self.norm(features))


class MaxPool(nn.Module):
    """Max pooling whose `padding` is the total, with the odd cell at the right and the bottom."""

    def __init__(self, size: int, stride: int, padding: int) -> None:
        super().__init__()
        self.size, self.stride, self.padding = size, stride, padding
        self.activation: nn.Module = nn.Identity()

    def take_activation(self, before: ConvBlock) -> None:
        """Move a rising activation behind the pooling, where it has fewer values to work on."""
        if self.stride > 1 and isinstance(before.activation, nn.LeakyReLU | nn.ReLU):
            self.activation, before.activation = before.activation, self.activation

    def forward(self, features: Tensor) -> Tensor:
        features = poolable(features)
        before, after = self.padding // 2, self.padding - self.padding // 2
        if (self.size, self.stride, self.padding) == (2, 2, 1):
            pooled = F.max_pool2d(features, 2, 2, ceil_mode=True)
        elif before == after <= self.size // 2:
            pooled = F.max_pool2d(features, self.size, self.stride, before)
        else:
            padded = F.pad(features, (before, after) * 2, value=-torch.inf)
            pooled = F.max_pool2d(padded, self.size, self.stride)
        return self.activation(pooled)


class Route(nn.Module):
    """Joins one of `groups` equal slices of each input's channels."""

    def __init__(self, groups: int = 1, group: int = 0) -> None:
        super().__init__()
        self.groups, self.group = groups, group

    def forward(self, *inputs: Tensor) -> Tensor:
        parts = [x.chunk(self.groups, 1)[self.group] if self.groups > 1 else x for x in inputs]
        return torch.cat(parts, 1) if len(parts) > 1 else parts[0]


class Shortcut(nn.Module):
    """Adds further inputs to the first, in the channels that they share with it."""

    def __init__(self, activation: nn.Module) -> None:
        super().__init__()
        self.activation = activation

    def forward(self, total: Tensor, *others: Tensor) -> Tensor:
        for other in others:
            missing = total.shape[1] - other.shape[1]
            total = total + (F.pad(other, (0, 0, 0, 0, 0, missing)) if missing else other)
        return self.activation(total)


class Product(nn.Module):
    """Multiplies features by gates, as `scale_channels` and `sam` do."""

    def __init__(self, activation: nn.Module) -> None:
        super().__init__()
        self.activation = activation

    def forward(self, gates: Tensor, features: Tensor) -> Tensor:
        return self.activation(gates * features)
