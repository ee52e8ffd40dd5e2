"""Telling which axis of an activation holds its channels, from the layers that made it."""

import warnings
from collections import defaultdict

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _NormBase
from torch.nn.modules.conv import _ConvNd

from lightning_tricks.core.head import is_linear

FIRST = 1
LAST = -1


def declared_axis(layer: nn.Module) -> int | None:
    """Return the channel axis of a layer's output, if its class says so."""
    if isinstance(layer, _ConvNd | _NormBase | nn.GroupNorm):
        return FIRST
    if is_linear(layer) or isinstance(layer, nn.Embedding | nn.MultiheadAttention | nn.RNNBase):
        return LAST
    # Subclasses of these often normalise the second axis.
    return LAST if type(layer) in (nn.LayerNorm, nn.RMSNorm) else None


class ChannelAxes:
    """Learns from the outputs of layers where an activation of a given shape has its channels.

    Args:
        given: The axis, if the user has named it.
    """

    def __init__(self, given: int | None = None) -> None:
        self.given = given
        self._by_shape: dict[torch.Size, set[int]] = defaultdict(set)
        self._latest_width = 0
        self._assumed: set[torch.Size] = set()

    def note(self, axis: int, output: Tensor) -> None:
        if output.ndim > 1:
            self._by_shape[output.shape].add(axis)
            self._latest_width = output.shape[axis]

    def axis_of(self, output: Tensor) -> int:
        if self.given is not None:
            return self.given
        if output.ndim <= 2:
            return LAST
        axes = self._by_shape[output.shape]
        if not axes:
            axes = {axis for axis in (FIRST, LAST) if output.shape[axis] == self._latest_width}
        if len(axes) == 1:
            return next(iter(axes))
        if output.shape not in self._assumed:
            self._assumed.add(output.shape)
            warnings.warn(
                f"Assuming that an output of shape {tuple(output.shape)} has its channels on axis "
                "1, since the layers leave that open. Say where they are with channel_axis=.",
                stacklevel=2,
            )
        return FIRST
