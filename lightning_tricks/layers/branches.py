"""The shapes of residual branches, apart from how they are normalised."""

from typing import Literal, NamedTuple

from torch import nn

from lightning_tricks.layers.parts import Conv
from lightning_tricks.layers.pooling import FlooredPool

Downsample = Literal["stride", "average", "max"]


class ConvShape(NamedTuple):
    """One convolution, padded so that only its stride changes the image size."""

    in_channels: int
    out_channels: int
    kernel_size: int
    stride: int = 1
    groups: int = 1

    def build(self, conv: Conv, bias: bool = True) -> nn.Module:
        return conv(**self._asdict(), padding=(self.kernel_size - 1) // 2, bias=bias)


def basic_branch(in_channels: int, out_channels: int, stride: int) -> list[ConvShape]:
    """Two 3x3 convolutions."""
    return [
        ConvShape(in_channels, out_channels, 3, stride),
        ConvShape(out_channels, out_channels, 3),
    ]


def bottleneck_branch(
    in_channels: int, out_channels: int, stride: int, inner: int | None = None, groups: int = 1
) -> list[ConvShape]:
    """A 3x3 convolution between two 1x1s, by default a quarter as wide as the output."""
    inner = inner or max(1, out_channels // 4)
    return [
        ConvShape(in_channels, inner, 1),
        ConvShape(inner, inner, 3, stride, groups),
        ConvShape(inner, out_channels, 1),
    ]


def projection(branch: list[ConvShape]) -> ConvShape | None:
    """Return the 1x1 shortcut that a branch needs, or None if it keeps its input's shape."""
    in_channels, out_channels = branch[0].in_channels, branch[-1].out_channels
    stride = max(shape.stride for shape in branch)
    if stride == 1 and in_channels == out_channels:
        return None
    return ConvShape(in_channels, out_channels, 1, stride)


def in_branch(shape: ConvShape, downsample: Downsample) -> tuple[ConvShape, list[nn.Module]]:
    """Return a branch's convolution, and any pooling after it that takes over its stride."""
    if downsample != "max" or shape.stride == 1:
        return shape, []
    return shape._replace(stride=1), [FlooredPool(shape.stride, takes_max=True)]


def in_shortcut(shape: ConvShape, downsample: Downsample) -> tuple[list[nn.Module], ConvShape]:
    """Return any pooling that takes over a shortcut's stride, and the convolution after it."""
    if downsample == "stride" or shape.stride == 1:
        return [], shape
    if downsample == "max":
        return [FlooredPool(shape.stride, takes_max=False)], shape._replace(stride=1)
    return [nn.AvgPool2d(shape.stride, ceil_mode=True)], shape._replace(stride=1)


def rounded_width(channels: float, multiple: int | None) -> int:
    """Round down or, as MobileNet does, to the nearest multiple that loses at most a tenth.

    >>> rounded_width(36, None), rounded_width(36, 8), rounded_width(19, 8)
    (36, 40, 24)
    """
    if multiple is None:
        return int(channels)
    nearest = max(1, int(channels / multiple + 0.5)) * multiple
    return nearest if nearest >= 0.9 * channels else nearest + multiple
